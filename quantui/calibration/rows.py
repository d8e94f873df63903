"""Rows of a JSONL file or a dataset, turned into documents: texts and conversations."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeGuard

from quantui.calibration.text import NOT_TEXT, read_lines
from quantui.errors import QuantUIError

Row = dict[str, Any]
Conversation = list[dict[str, Any]]
Document = str | Conversation

_USUAL_COLUMNS = ("text", "messages")
_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
_JSONL_REMEDY = 'Put one JSON object on each line, such as {"text": "..."}.'


def jsonl_rows(path: Path) -> Iterator[tuple[str, Row]]:
    """Each row, after the words that say where it is."""
    for number, line in read_lines(path):
        where = f"{path}, line {number},"
        try:
            row = json.loads(line)
        except (ValueError, RecursionError) as error:
            cause = f"{error.msg}: column {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
            raise QuantUIError(f"{where} is not valid JSON ({cause}). {_JSONL_REMEDY}") from error
        if not isinstance(row, dict):
            raise QuantUIError(f"{where} is not a JSON object. {_JSONL_REMEDY}")
        yield where, row


def documents(rows: Iterable[tuple[str, Row]], column: str | None, source: str) -> Iterator[Document]:
    """The document in each row that is not blank."""
    columns: tuple[str, ...] = (column,) if column else ()
    empty = True
    for where, row in rows:
        if all(map(_is_blank, row.values())):
            continue
        columns = columns or _choose_columns(row, where)
        values = _values(row, columns)
        if not values:
            raise QuantUIError(
                f"{where} has no column {' or '.join(map(repr, columns))}. Its columns are {_listed(row)}. "
                "Name one that every row has, by adding ,column=NAME after the source."
            )
        value = next((value for value in values if not _is_blank(value)), None)
        if value is not None:
            empty = False
            yield _document(value, where)
    if empty:
        raise QuantUIError(f"{source} is empty: no row holds any text. Choose another source or column.")


def _choose_columns(row: Row, where: str) -> tuple[str, ...]:
    if _values(row, _USUAL_COLUMNS):
        return _USUAL_COLUMNS
    # A null or a list of turns may be the real content, and then the one string is only its label.
    candidates = [name for name, value in row.items() if value is None or isinstance(value, str) or _is_turns(value)]
    if len(candidates) == 1:
        return (candidates[0],)
    raise QuantUIError(
        f"{where} has no column 'text' or 'messages', and no single column of text. Its columns are {_listed(row)}. "
        "Choose one by adding ,column=NAME after the source."
    )


def _values(row: Row, names: Iterable[str]) -> list[Any]:
    """What the row holds under these names, in any letter case; an exact spelling comes first."""
    return [
        row[key]
        for name in names
        for key in sorted(row, key=name.__ne__)
        if key.strip().casefold() == name.strip().casefold()
    ]


def _document(value: Any, where: str) -> Document:
    if isinstance(value, str):
        return _clean(value, where)
    if _is_turns(value):
        return [_message(turn, where) for turn in value]
    raise QuantUIError(
        f"{where} holds {value!r:.40} where text or a list of messages should be. "
        "Mend the row, or choose another column by adding ,column=NAME after the source."
    )


def _message(turn: Row, where: str) -> dict[str, Any]:
    # Datasets give every message every key, with nulls that a chat template would take for values.
    message = {key.strip().casefold(): value for key, value in turn.items() if value is not None}
    role, content = message.get("role"), message.get("content", "" if "tool_calls" in message else None)
    if _is_turns(content) and all(isinstance(part.get("text"), str) for part in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(role, str) or not isinstance(content, str):
        raise QuantUIError(
            f"{where} has a message without a role and text content (its keys are {_listed(turn)}). "
            'Write each as {"role": "user", "content": "..."}.'
        )
    role = role.strip().lower()
    if role not in _ROLES:  # some templates would drop the message without a word
        raise QuantUIError(f"{where} has a message with the role {role!r:.40}. Use one of {', '.join(_ROLES)}.")
    return message | {"role": role, "content": _clean(content, where)}


def _clean(text: str, where: str) -> str:
    if fault := NOT_TEXT.search(text):
        raise QuantUIError(f"{where} holds {fault.group()!a}, which is not a character of text. Remove it.")
    return text.replace("\r\n", "\n")


def _is_turns(value: Any) -> TypeGuard[list[Row]]:
    return isinstance(value, list) and bool(value) and all(isinstance(turn, dict) for turn in value)


def _is_blank(value: Any) -> bool:
    return value is None or value == [] or (isinstance(value, str) and not value.strip())


def _listed(row: Row) -> str:
    return ", ".join(map(repr, row))
