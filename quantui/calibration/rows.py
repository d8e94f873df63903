"""Rows of a file or a dataset, turned into documents: texts and conversations."""

import ast
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from quantui.calibration.conversations import Conversation, folded, from_exchange, from_turns, is_objects
from quantui.calibration.text import clean_text
from quantui.errors import QuantUIError

Row = dict[str, Any]
Rows = Iterator[tuple[str, Row]]
"""Each row, after the words that say where it is."""
Document = str | Conversation

_TURNS = ("messages", "conversations", "conversation")
_PROMPTS = ("instruction", "prompt", "query")
_INPUTS = ("input", "context")
_ANSWERS = ("output", "response", "completion")
_NUMBER = re.compile(r"[\d\s.,:/+-]*\d[\d\s.,:/+-]*")
_CHOOSE = "by adding ,column=NAME after the source (or ,column=QUESTION+ANSWER for a chat)."


def names_content(names: Iterable[str], column: str | None) -> bool:
    """Whether a table with these columns could be read without guessing."""
    have = folded(dict.fromkeys(names, "")).keys()
    if column:
        return _fold(column) in have or {*map(_fold, column.split("+"))} <= have
    return not have.isdisjoint((*_TURNS, "text")) or not (have.isdisjoint(_PROMPTS) or have.isdisjoint(_ANSWERS))


def documents(rows: Iterable[tuple[str, Row]], column: str | None, source: str) -> Iterator[Document]:
    """The document in each row that is not blank."""
    first = empty = True
    for where, row in rows:
        if all(map(_is_blank, row.values())):
            continue
        if first and not names_content(row, column):
            column = column or _only_text_column(row, where)
        first = False
        if not names_content(row, column):
            raise QuantUIError(
                f"{where} has no column {column or 'text'!r}. Its columns are {_listed(row)}. "
                f"Name one that every row has, {_CHOOSE}"
            )
        if document := _named(row, column, where) if column else _recognised(folded(row), where):
            empty = False
            yield document
    if empty:
        raise QuantUIError(f"{source} is empty: no row holds any text. Choose another source or column.")


def _recognised(row: Row, where: str) -> Document | None:
    """A conversation beats `text`, which beside one is usually the same words in another model's template."""
    system = _first(row, ("system", "system_prompt"))
    if turns := _first(row, _TURNS):
        return _document(_parsed(turns), where, system)
    prompts, answer = [_first(row, _PROMPTS), _first(row, _INPUTS)], _first(row, _ANSWERS)
    if is_objects(prompts[0]) and is_objects(answer):
        return from_turns(prompts[0] + answer, system, where)
    if "text" not in row or (prompts[0] is not None and answer is not None):
        return from_exchange(prompts, answer, system, _parsed(_first(row, ["history"])), where)
    return _document(row["text"], where)


def _named(row: Row, column: str, where: str) -> Document | None:
    cells = folded(row)
    if _fold(column) in map(_fold, row):
        value = row.get(column, cells.get(_fold(column)))  # An exact spelling comes first.
        return _document(_parsed(value) if _fold(column) in _TURNS else value, where)
    *prompts, answer = (cells.get(_fold(part)) for part in column.split("+"))
    return from_exchange(prompts, answer, None, None, where)


def _only_text_column(row: Row, where: str) -> str:
    # A null or a list of turns may be the real content, and then the one string is only its label.
    candidates = [name for name, value in row.items() if value is None or isinstance(value, str) or is_objects(value)]
    if len(candidates) > 1:  # In a CSV file, numbers are strings too.
        candidates = [name for name in candidates if not _NUMBER.fullmatch(str(row[name])[:40])]
    if len(candidates) == 1 and candidates[0]:
        return candidates[0]
    raise QuantUIError(
        f"{where} is not a text, Alpaca, ShareGPT or messages row, and has no single column of text. "
        f"Its columns are {_listed(row)}. Choose one {_CHOOSE}"
    )


def _document(value: Any, where: str, system: Any = None) -> Document | None:
    if _is_blank(value):
        return None
    if isinstance(value, str):
        return clean_text(value, where)
    if is_objects(value):
        return from_turns(value, system, where)
    raise QuantUIError(
        f"{where} holds {value!r:.40} where text or a list of messages should be. "
        f"Mend the row, or choose another column {_CHOOSE}"
    )


def _parsed(value: Any) -> Any:
    """A table keeps a list in one cell, as JSON or as Python prints it."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return json.loads(json.dumps(parse(value.strip())))
    return value


def _first(row: Row, names: Iterable[str]) -> Any:
    return next((row[name] for name in names if not _is_blank(row.get(name))), None)


def _fold(name: str) -> str:
    return name.strip().casefold()


def _is_blank(value: Any) -> bool:
    return value is None or value == [] or (isinstance(value, str) and not value.strip())


def _listed(row: Row) -> str:
    return f"{', '.join(map(repr, row)):.400}"
