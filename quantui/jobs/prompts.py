"""A file of prompts for a batch."""

import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from quantui.calibration.rows import Row, Rows, documents
from quantui.calibration.sources import file_rows
from quantui.calibration.text import read_lines
from quantui.errors import QuantUIError
from quantui.jobs.chat_worker import Messages
from quantui.jobs.child import Child
from quantui.jobs.preflight import PUBLIC_SUFFIXES, Limits

MAX_PROMPTS = 1000
_TIMEOUT_SECONDS = 60
_POLL_SECONDS = 0.1
_LINE_SUFFIXES = (".txt", ".md")
_USUAL_COLUMNS = ("messages", "conversations", "prompt", "prompts", "instruction", "question", "query", "text", "input")


@dataclass(frozen=True)
class PromptRow:
    cells: dict[str, Any]
    """The row as the file has it, in values that JSON can hold. Empty for a blank row."""
    conversation: Messages
    """It ends with the user's message. Empty if the row has no prompt."""


@dataclass(frozen=True)
class Prompts:
    file: str
    column: str
    rows: list[PromptRow]
    """Every row of the file in order, so that the answers can be joined back to it."""
    unused: list[str]
    """The columns and fields that the models are not given."""

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(name for row in self.rows for name in row.cells))

    @property
    def conversations(self) -> list[Messages]:
        return [row.conversation for row in self.rows if row.conversation]

    @property
    def blank(self) -> int:
        """Rows that hold something, but no prompt."""
        return sum(bool(row.cells) and not row.conversation for row in self.rows)


def suffixes(limits: Limits | None) -> tuple[str, ...]:
    return PUBLIC_SUFFIXES if limits else (*PUBLIC_SUFFIXES, ".parquet")


def read_prompts_apart(path: Path, column: str, limits: Limits | None, stop: threading.Event | None = None) -> Prompts:
    """In a child process, so that a damaged or huge file cannot harm the app."""
    if path.suffix.lower() not in suffixes(limits):
        raise QuantUIError(f"{path.name} is not a kind of file that is read. Save it as {', '.join(suffixes(limits))}.")
    most = limits.batch_prompts if limits else MAX_PROMPTS
    child = Child(_send_prompts, path, column, most, memory_remedy="Split the file.")
    deadline, prompts = time.monotonic() + _TIMEOUT_SECONDS, None
    try:
        while prompts is None and time.monotonic() < deadline:
            if stop and stop.is_set():
                raise QuantUIError(f"Reading {path.name} was stopped.")
            prompts = child.receive(_POLL_SECONDS)
    except QuantUIError as error:  # An upload's folder means nothing to its owner.
        raise QuantUIError(str(error).replace(str(path), path.name)) from error
    finally:
        child.kill()
    if prompts is None:
        raise QuantUIError(f"{path.name} took too long to read. Split the file.")
    return prompts


def read_prompts(path: Path, column: str = "", most: int = MAX_PROMPTS) -> Prompts:
    if path.suffix.lower() in _LINE_SUFFIXES:
        column, lines = "", ((f"{path}, line {number},", {"text": line}) for number, line in read_lines(path))
        found = _prompts(_filled(lines), "text", path)
    else:
        rows = _filled(file_rows(path, column.strip() or _header_column(path)))
        first = list(islice(rows, 1))
        column = _choose_column(first[0][1], column.strip(), path) if first else ""
        found = _prompts(chain(first, rows), column, path)
    conversations, taken = [], []
    for cells, prompt in found:
        conversations += [prompt] if prompt else []
        taken.append(PromptRow(cells, prompt))
        if len(conversations) > most:
            raise QuantUIError(f"{path} holds more than {most:,} prompts, the most that a batch takes. Split the file.")
    if not conversations:
        raise QuantUIError(f"{path} holds no prompts. Put one on each line, or in a column named prompt.")
    unused = dict.fromkeys(name for row in taken for name in row.cells if name != (column or "text"))
    return Prompts(path.name, column, taken, list(unused))


def _send_prompts(connection: Connection, path: Path, column: str, most: int) -> None:
    connection.send(read_prompts(path, column, most))


def _header_column(path: Path) -> str | None:
    """The usual name that finds the header, which in a spreadsheet may stand under a title."""
    for name in _USUAL_COLUMNS if path.suffix.lower() in (".csv", ".tsv") else ():
        with suppress(QuantUIError, StopIteration):
            if _key(next(file_rows(path, name))[1], name):
                return name
    return None


def _choose_column(row: Row, named: str, path: Path) -> str:
    if key := next(filter(None, (_key(row, name) for name in ([named] if named else _USUAL_COLUMNS))), None):
        return key
    if len(row) == 1 and not named:
        return next(iter(row))
    raise QuantUIError(
        f"{path} has no column named {named or 'prompt'!r}. Its columns are {', '.join(map(repr, row)):.400}. "
        "Type the one that holds the prompts."
    )


def _prompts(rows: Rows, column: str, path: Path) -> Iterator[tuple[Row, Messages]]:
    """An empty one for each row whose prompt is blank."""
    for where, row in rows:
        if not (key := _key(row, column)):
            raise QuantUIError(f"{where} has no {column!r}. Give every row one.")
        if _is_blank(row[key]):
            yield row, []
            continue
        if isinstance(row[key], list) and all(isinstance(each, str) for each in row[key]):
            yield from _prompts(((where, {key: each}) for each in row[key]), key, path)
            continue
        if not isinstance(row[key], str | list):
            raise QuantUIError(f"{where} holds {row[key]!r:.40} where a prompt should be. Put it in quotes.")
        [document] = documents([(where, {key: row[key]})], key, str(path))
        if isinstance(document, str):
            # An Alpaca row keeps what its instruction is about in a column of its own.
            about = row.get(_key(row, "input")) if key.strip().casefold() == "instruction" else None
            parts = [document, about] if isinstance(about, str) and about.strip() else [document]
            document = [{"role": "user", "content": "\n\n".join(part.strip() for part in parts)}]
        messages = [{"role": turn["role"], "content": turn["content"]} for turn in document]
        while messages and messages[-1]["role"] != "user":  # A recorded answer is the models' to give.
            messages.pop()
        yield row, messages


def _filled(rows: Rows) -> Rows:
    return ((where, row) for where, row in rows if not all(map(_is_blank, row.values())))


def _key(row: Row, name: str) -> str:
    return next((key for key in row if key.strip().casefold() == name.strip().casefold()), "")


def _is_blank(value: object) -> bool:
    return value is None or value == [] or (isinstance(value, str) and not value.strip())
