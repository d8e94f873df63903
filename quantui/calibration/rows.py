"""Rows of a file or a dataset, turned into documents: texts and conversations."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from quantui.calibration import columns
from quantui.calibration.columns import (
    Row,
    Rows,
    fold,
    has_column,
    is_blank,
    is_conversation,
    is_objects,
    key_of,
    names_content,
)
from quantui.calibration.conversations import (
    Conversation,
    Messages,
    as_text,
    from_exchange,
    from_history,
    from_turns,
    parsed,
)
from quantui.calibration.nesting import unnested
from quantui.calibration.notes import Notes, listed
from quantui.calibration.picture_cells import held_in, with_held_pictures
from quantui.calibration.picture_turns import asked_of, illustrated
from quantui.core.errors import QuantUIError
from quantui.core.front_end import remedy

Document = str | Conversation

_ROW_NUMBER = re.compile(r"[A-Za-z]?\d+")


@dataclass(frozen=True)
class ParsedRow:
    cells: Row
    column: str
    """The one that gave the document."""
    document: Document | None


def documents(
    rows: Rows, column: str | None, source: str, notes: Notes, folders: tuple[Path, ...] = ()
) -> Iterator[Document]:
    """The document in each row that has one. Rows may name pictures in `folders`."""
    empty = True
    for entry in entries((each for each in rows if each[1]), column, notes, as_prompts=False, folders=folders):
        if entry.document:
            empty = False
            yield entry.document
    if empty:
        raise QuantUIError(f"{source} is empty: no row holds any text. Choose another source or column.")


def entries(
    rows: Rows, column: str | None, notes: Notes, *, as_prompts: bool, folders: tuple[Path, ...] = ()
) -> Iterator[ParsedRow]:
    """One for every row. `as_prompts` makes each document a conversation, and leaves out the columns of answers."""

    def holding(rows: Rows) -> Rows:
        return rows if as_prompts else with_held_pictures(rows, column, folders)

    rows, column = unnested(holding(rows), column, notes)
    sample, rows = columns.sampled(holding(rows))
    guessed = None
    if sample and not column and not any(names_content(row) for _, row in sample):
        guessed = columns.text_column([row for _, row in sample])
        if guessed is None and not all(_is_only_pictures(row) for _, row in sample):
            raise QuantUIError(
                f"{sample[0][0]} is not a text, Alpaca, ShareGPT or messages row, and has no single column of text. "
                f"Its columns are {listed(sample[0][1])}. Choose one {_how_to_choose(as_prompts)}"
            )
    wanted = column or guessed or _beside_numbering([row for _, row in sample])

    def is_complete(row: Row) -> bool:
        return has_column(row, wanted) if wanted else names_content(row)

    usual = {*chain.from_iterable(row for _, row in sample if is_complete(row))}
    for where, row in rows:
        if is_complete(row):
            yield _Fields(row, where, notes, as_prompts, folders).entry(wanted)
        elif _is_only_pictures(row):
            yield _Fields(row, where, notes, as_prompts, folders).entry(None)
        elif all(key in usual or is_blank(value) for key, value in row.items()):  # Many writers leave out a null.
            yield ParsedRow(row, "", None)
        else:
            raise QuantUIError(
                f"{where} has no column {wanted or ('prompt' if as_prompts else 'text')!r}. Its columns are "
                f"{listed(row)}. Name one that every row has, {_how_to_choose(as_prompts)}"
            )


def _is_only_pictures(row: Row) -> bool:
    """Beside labels and numbers."""
    texts = (str(value) for value in row.values() if isinstance(value, str | list | dict))
    return any(map(held_in, row.values())) and not any(map(columns.is_prose, texts))


def _beside_numbering(sample: list[Row]) -> str | None:
    """The column of text, where the one named `question` or `conversation` only numbers the rows."""
    names = [key for key in sample[0] if names_content([key]) and fold(key) != "text"] if sample else []
    if len(names) != 1 or fold(names[0]) not in (*columns.TURNS, *columns.QUESTIONS):
        return None
    if not all(_ROW_NUMBER.fullmatch(str(row.get(names[0]))) for row in sample):
        return None
    rest = [{key: value for key, value in row.items() if key != names[0]} for row in sample]
    return key_of(sample[0], "text") or columns.text_column(rest)


class _Fields:
    """One row. Whatever is not taken from it is named as unused."""

    def __init__(self, row: Row, where: str, notes: Notes, as_prompts: bool, folders: tuple[Path, ...]) -> None:
        self._row, self._where, self._notes, self._as_prompts = row, where, notes, as_prompts
        self._pictures, self._folders = [each for value in row.values() for each in held_in(value)], folders
        self._left = {key: value for key, value in row.items() if not is_blank(value) and not held_in(value)}
        self._keys = {fold(key): key for key in reversed(self._left)}

    def entry(self, column: str | None) -> ParsedRow:
        key = key_of(self._row, column) if column else self._main_key()
        if key is not None:
            document = self._document(key, named=bool(column))
        elif column:
            *prompts, answer = (self._take(fold(part)) for part in column.split("+"))
            document = self._conversation(self._exchange(prompts, answer))
        else:
            document = None
        if self._pictures and isinstance(document, str) and fold(key or "") in (*columns.PROMPTS, *columns.QUESTIONS):
            document = asked_of(self._pictures, document)
        else:
            document = illustrated(document, self._pictures, self._where, self._folders)
        if document:
            self._notes.leave_out(self._left)
        return ParsedRow(self._row, key or column or "", document)

    def _main_key(self) -> str | None:
        """A conversation beats `text`, which beside one is usually the same words in another model's template."""
        is_exchange = self._as_prompts or self._has(*columns.ANSWERS)
        first = (*columns.PROMPTS, *(columns.QUESTIONS if self._as_prompts else ())) if is_exchange else ()
        order = (*columns.TURNS, *first, "text", *columns.PROMPTS, *columns.QUESTIONS)
        # In a batch, a blank prompt is not made good by its input.
        has_prompt = self._as_prompts and any(fold(key) in order for key in self._row)
        last = () if has_prompt else ("input",) if self._as_prompts else ("input", *columns.ANSWERS)
        return next((self._keys[name] for name in (*order, *last) if name in self._keys), None)

    def _document(self, key: str, named: bool) -> Document | None:
        value = self._left.pop(key, None)
        if value is None:
            return None
        if fold(key) in columns.TURNS or is_conversation(parsed(value)):
            value = parsed(value)
        if is_objects(value):
            answer = None if self._as_prompts or named else parsed(self._take(*columns.ANSWERS))
            given = value + answer if is_objects(answer) else value
            turns = from_turns(given, self._where, self._notes, keeps_pictures=not self._as_prompts)
            return self._conversation(turns if is_objects(answer) else turns + from_exchange([], answer, self._where))
        if not all(isinstance(each, str) for each in (value if isinstance(value, list) else [value])):
            raise QuantUIError(
                f"{self._where} holds {value!r:.40} where text or a list of messages should be. "
                f"Mend the row, or choose another column {_how_to_choose(self._as_prompts)}"
            )
        in_a_chat = self._has(*columns.ANSWERS, *columns.INPUTS, *columns.SYSTEM, *columns.HISTORY, *columns.TOOLS)
        if self._as_prompts or (in_a_chat and not named and fold(key) != "text"):
            answer = None if self._as_prompts else self._take(*columns.ANSWERS)
            return self._conversation(self._exchange([value, *map(self._take, columns.INPUTS)], answer))
        return as_text(value, self._where)

    def _exchange(self, prompts: list[Any], answer: Any) -> Messages:
        history = parsed(self._take(*columns.HISTORY)) or []
        if isinstance(history, str):  # Written out in prose, it has no turns to tell apart.
            history, prompts = [], [history, *prompts]
        if self._as_prompts:
            prompts = [part.strip() if isinstance(part, str) else part for part in prompts]
        if is_conversation(answer):
            exchange = from_exchange(prompts, None, self._where) + from_turns(answer, self._where, self._notes)
        else:
            exchange = from_exchange(prompts, answer, self._where)
        return exchange and from_history(history, self._where, self._notes) + exchange

    def _conversation(self, messages: Messages) -> Conversation | None:
        if not messages:
            return None
        if messages[0]["role"] != "system" and (system := self._take(*columns.SYSTEM)):
            messages = [{"role": "system", "content": as_text(system, self._where)}, *messages]
        key = next((self._keys[name] for name in columns.TOOLS if name in self._keys), "")
        tools = parsed(self._left.get(key))
        tools = list(map(parsed, tools if isinstance(tools, list) else [tools]))
        if self._as_prompts or not is_objects(tools):
            return Conversation(messages)
        del self._left[key]
        return Conversation(messages, tools)

    def _has(self, *names: str) -> bool:
        return any(self._keys.get(name) in self._left for name in names)

    def _take(self, *names: str) -> Any:
        return next((self._left.pop(self._keys[name]) for name in names if self._has(name)), None)


def _how_to_choose(as_prompts: bool) -> str:
    if as_prompts:
        return "by typing its name into Column of prompts."
    return remedy(
        command="by adding ,column=NAME after the source (or ,column=QUESTION+ANSWER for a chat).",
        page="by typing its name into Column, or into Scoring column for the text to score on "
        "(QUESTION+ANSWER makes a chat).",
    )
