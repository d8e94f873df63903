"""A file of prompts for a batch."""

import json
import threading
import time
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from quantui.calibration import folders
from quantui.calibration.columns import Rows, is_blank
from quantui.calibration.conversations import Conversation
from quantui.calibration.notes import Notes
from quantui.calibration.rows import ParsedRow, entries
from quantui.calibration.sources import file_rows
from quantui.calibration.text import read_lines
from quantui.calibration.workbook import require_unpacks_within
from quantui.core.child import Child
from quantui.core.errors import QuantUIError
from quantui.jobs.caller import Limits
from quantui.jobs.conversation import Messages

MAX_PROMPTS = 1000
_MAX_ROWS = 100_000
_TIMEOUT_SECONDS = 60
_POLL_SECONDS = 0.1
_MESSAGE_KEYS = ("role", "content", "tool_calls", "tool_call_id", "name", "reasoning_content")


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
    notes: list[str] = field(default_factory=list)
    """What else reading left out or had to decide, as sentences."""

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
    return folders.PUBLIC_SUFFIXES if limits else folders.UPLOAD_SUFFIXES


def read_prompts_in_child(
    path: Path, column: str, limits: Limits | None, stop: threading.Event | None = None
) -> Prompts:
    """In a child process, so that a damaged or huge file cannot harm the app."""
    if path.suffix.lower() not in suffixes(limits):
        raise QuantUIError(f"{path.name} is not a kind of file that is read. Save it as {', '.join(suffixes(limits))}.")
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    try:
        with Child(_send_prompts, path, column, limits, memory_remedy="Split the file.") as child:
            while time.monotonic() < deadline:
                if stop and stop.is_set():
                    raise QuantUIError(f"Reading {path.name} was stopped.")
                if prompts := child.receive(_POLL_SECONDS):
                    return prompts
    except QuantUIError as error:  # An upload's folder means nothing to its owner.
        raise QuantUIError(str(error).replace(str(path), path.name)) from error
    raise QuantUIError(f"{path.name} took too long to read. Split the file.")


def read_prompts(path: Path, column: str = "", most: int = MAX_PROMPTS) -> Prompts:
    notes, rows, columns, count = Notes(), list[PromptRow](), dict[str, None](), 0
    is_text = folders.kind_of(path) == "text"
    named = None if is_text else column.strip() or None
    found = _lines(path, notes) if is_text else file_rows(path, named, notes)
    for entry in entries(_bounded(found, path), named, notes, as_prompts=True):
        row = _prompt_row(entry, notes)
        rows.append(row)
        if row.conversation:
            columns[entry.column] = None
            if (count := count + 1) > most:
                raise _too_many(path, f"{most:,} prompts")
    if not count:
        raise QuantUIError(f"{path} holds no prompts. Put one on each line, or in a column named prompt.")
    while not rows[-1].cells:  # Spreadsheets save empty rows below a table.
        rows.pop()
    remarks = [remark.replace(str(path), path.name) for remark in notes.remarks]
    return Prompts(path.name, "" if is_text else ", ".join(columns), rows, list(notes.unused), remarks)


def _send_prompts(connection: Connection, path: Path, column: str, limits: Limits | None) -> None:
    if limits:
        require_unpacks_within(path, limits.upload_bytes)
    connection.send(read_prompts(path, column, limits.batch_prompts if limits else MAX_PROMPTS))


def _lines(path: Path, notes: Notes) -> Rows:
    for number, line in enumerate(read_lines(path, notes), start=1):
        yield f"{path}, line {number},", {"prompt": line.strip()}


def _bounded(rows: Rows, path: Path) -> Rows:
    for index, (where, row) in enumerate(rows):
        if index < _MAX_ROWS:
            yield where, row
        elif not all(map(is_blank, row.values())):
            raise _too_many(path, f"{_MAX_ROWS:,} rows")


def _too_many(path: Path, what: str) -> QuantUIError:
    return QuantUIError(f"{path} holds more than {what}, the most that a batch takes. Split the file.")


def _prompt_row(entry: ParsedRow, notes: Notes) -> PromptRow:
    if all(map(is_blank, entry.cells.values())):
        return PromptRow({}, [])
    turns = list(entry.document.messages) if isinstance(entry.document, Conversation) else []
    while turns and turns[-1]["role"] != "user":  # A recorded answer is the models' to give.
        notes.leave_out([f"the last answer in {entry.column}"])
        turns.pop()
    notes.leave_out(f"messages.{key}" for turn in turns for key in turn if key not in _MESSAGE_KEYS)
    messages = [{key: turn[key] for key in turn if key in _MESSAGE_KEYS} for turn in turns]
    # Parquet has dates and bytes, and Python's JSON has NaN.
    return PromptRow(json.loads(json.dumps(entry.cells, default=str), parse_constant=str), messages)
