"""A user's task: a table of prompts, each with what a right reply holds. Free of torch."""

import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from pathlib import Path, PureWindowsPath
from typing import Any

from quantui.calibration import columns, folders
from quantui.calibration.columns import Row, Rows, fold, is_blank, is_conversation
from quantui.calibration.conversations import PARTS, Messages, as_text, from_exchange, from_turns, parsed
from quantui.calibration.nesting import unnested
from quantui.calibration.notes import Notes, listed
from quantui.calibration.sources import file_rows
from quantui.core.errors import QuantUIError, require_choice
from quantui.core.paths import typed_path
from quantui.core.pictures import Picture
from quantui.core.units import format_size
from quantui.engine.tools import Tool, tool_use
from quantui.evaluation.marking import DEFAULT_MATCH, MARKERS

MAX_ROWS = 20_000
MAX_BYTES = 500_000_000
"""Of the rows' text and pictures, which stay in memory."""
_PROMPT = ("prompt", *columns.TURNS, *columns.PROMPTS, *columns.QUESTIONS, "input")
_EXPECTED = ("expected", "expected_output", "expected_answer", "answer", "answers", "target", "reference", "output")
_IMAGE = ("image", "picture")
_MATCH_ALIASES = {"containment": "contains", "exact_match": "exact", "tool_call": "tool", "tool_calls": "tool"}
_LAYOUT = "A task is a CSV, TSV, JSONL, JSON, Excel or Parquet table with the columns prompt and expected."


@dataclass(frozen=True)
class TaskRow:
    place: str
    """In the file, such as `line 7`."""
    messages: Messages
    """Their text alone."""
    match: str
    expected: Any
    """As its marker has read it."""
    tools: tuple[Tool, ...] = ()
    picture: Picture | None = None

    @property
    def prompt(self) -> str:
        return str(self.messages[-1]["content"])

    @property
    def expected_text(self) -> str:
        as_json = self.match in ("json", "tool")
        return json.dumps(self.expected, ensure_ascii=False) if as_json else " or ".join(self.expected)

    @property
    def conversation(self) -> Messages:
        """With the picture in the user's last turn."""
        if self.picture is None:
            return self.messages
        last = max(index for index, turn in enumerate(self.messages) if turn["role"] == "user")
        parts = [{"type": "image", "image": self.picture}, {"type": "text", "text": self.messages[last]["content"]}]
        return [turn | {"content": parts} if index == last else turn for index, turn in enumerate(self.messages)]

    @cached_property
    def digest(self) -> str:
        facts = self.messages, self.match, self.expected, self.tools, self.picture and self.picture.digest
        return sha256(json.dumps(facts, default=str).encode()).hexdigest()


@dataclass(frozen=True)
class Task:
    name: str
    rows: tuple[TaskRow, ...]
    notes: tuple[str, ...] = ()
    """What reading left out or had to decide, as sentences."""

    @property
    def digest(self) -> str:
        """Of what is asked and how it is marked, whatever the file's name or format."""
        return sha256("".join(row.digest for row in self.rows).encode()).hexdigest()


def read_task(
    path: str | Path, match: str = DEFAULT_MATCH, *, uploads: Mapping[str, Path] | None = None, most: int = MAX_ROWS
) -> Task:
    """`match` marks the rows that name no way of their own. With `uploads`, a picture's path can only name those."""
    require_choice("way of marking", match, MARKERS)
    file = typed_path(path)
    if not os.path.isfile(file):  # noqa: PTH113 - it never raises.
        raise QuantUIError(f"There is no task file at {file.absolute()}. Check the path. {_LAYOUT}")
    try:
        return _Reader(file, match, uploads).task(most)
    except QuantUIError as error:  # An upload's folder means nothing to its owner.
        raise QuantUIError(str(error).replace(str(file), file.name)) from error


class _Reader:
    def __init__(self, path: Path, match: str, uploads: Mapping[str, Path] | None) -> None:
        self._path, self._match, self._uploads, self._notes = path, match, uploads, Notes()
        self._pictures: dict[str | bytes, Picture] = {}
        self._tools: dict[str, tuple[Tool, ...]] = {}
        self._bytes = 0

    def task(self, most: int) -> Task:
        path, notes, rows = self._path, self._notes, list[TaskRow]()
        if folders.kind_of(path) == "text":
            raise QuantUIError(f"{path} is not named as a table. {_LAYOUT}")
        for where, cells in self._cells():
            if all(map(_is_empty, cells.values())):
                continue
            if len(rows) == most:
                raise QuantUIError(f"{path} holds more than {most:,} rows, the most that a task takes. Keep fewer.")
            rows.append(self._row(where, cells))
            if self._bytes > MAX_BYTES:
                raise QuantUIError(f"{path} holds over {format_size(MAX_BYTES)} with its pictures. Keep fewer rows.")
        if not rows:
            raise QuantUIError(f"{path} has no rows. {_LAYOUT}")
        if repeats := len(rows) - len({row.digest for row in rows}):
            notes.remark(f"Rows of {path} that repeat another: {repeats:,}. They make the intervals look too narrow.")
        return Task(
            path.name, tuple(rows), tuple(each.replace(str(path), path.name) for each in notes.sentences(path.name))
        )

    def _cells(self) -> Rows:
        """JSON may keep the rows inside an object. But a row's own objects, such as a call, are not rows."""
        sample, rows = columns.sampled(file_rows(self._path, "expected", self._notes))
        is_flat = any(_name(key) in _EXPECTED for _, row in sample for key in row)
        return rows if is_flat else unnested(rows, None, self._notes)[0]

    def _row(self, where: str, row: Row) -> TaskRow:
        cells = {_name(key): value for key, value in row.items()}

        def take(*names: str, required: bool = False) -> Any:
            name = next((name for name in names if name in cells), None)
            if required and name is None:
                raise QuantUIError(f"{where} has no column {names[0]!r}. Its columns are {listed(row)}. {_LAYOUT}")
            return None if name is None or _is_empty(value := cells.pop(name)) else value

        prompt, expected = take(*_PROMPT, required=True), take(*_EXPECTED, required=True)
        messages = self._messages(where, prompt, [take(name) for name in columns.INPUTS], take(*columns.SYSTEM))
        match, tools = self._row_match(where, take("match")), self._row_tools(where, take(*columns.TOOLS))
        if match in ("contains", "exact") and isinstance(expected, str) and isinstance(parsed(expected), list):
            self._notes.remark(
                f"A list in expected, in {self._path}, is taken as one text. For several right answers, make it a "
                "list in a JSONL file. To compare lists, mark it as json."
            )
        expected = _expected(where, expected, match, tools)
        picture = self._picture(where, take(*_IMAGE))
        self._notes.leave_out(key for key, value in cells.items() if not _is_empty(value))
        self._bytes += len(str((messages, expected)))
        return TaskRow(where.removeprefix(f"{self._path}, ").rstrip(","), messages, match, expected, tools, picture)

    def _messages(self, where: str, prompt: Any, inputs: list[Any], system: Any) -> Messages:
        if is_blank(prompt):
            raise QuantUIError(f"{where} has no prompt. Fill it in, or remove the row.")
        if is_conversation(turns := parsed(prompt)):
            messages = from_turns(turns, where, self._notes, keeps_pictures=True)
            if any(PARTS in turn for turn in messages):
                raise QuantUIError(f"{where} has a picture inside a message. Move it to a column named image.")
        else:
            messages = from_exchange([as_text(part, where).strip() for part in (prompt, *inputs)], None, where)
        roles = [turn["role"] for turn in messages]
        if "user" not in roles or roles[-1] not in ("user", "tool"):
            raise QuantUIError(f"{where} does not end on a message to answer. Move the last reply to expected.")
        if system is not None and roles[0] != "system":
            messages.insert(0, {"role": "system", "content": as_text(system, where).strip()})
        return messages

    def _row_match(self, where: str, cell: Any) -> str:
        typed = self._match if cell is None else _name(str(cell))
        if (match := _MATCH_ALIASES.get(typed, typed)) not in MARKERS:
            raise QuantUIError(f"{where} has the match {cell!r:.80}. Write one of {', '.join(MARKERS)}, or nothing.")
        return match

    def _row_tools(self, where: str, cell: Any) -> tuple[Tool, ...]:
        if (key := repr(cell)) not in self._tools:  # Most tasks give every row the same ones.
            given = parsed(cell)
            given = [] if given is None else list(map(parsed, given)) if isinstance(given, list) else [given]
            try:
                use = tool_use(_without_nulls(given) if folders.kind_of(self._path) == "arrow" else given)
            except QuantUIError as error:
                raise QuantUIError(f"{where} has tools that cannot be offered. {error}") from error
            self._tools[key], self._bytes = use.tools if use else (), self._bytes + len(key)
        return self._tools[key]

    def _picture(self, where: str, cell: Any) -> Picture | None:
        if isinstance(cell, dict):  # As the datasets library stores one.
            cell = cell.get("bytes") or cell.get("path")
        if cell is None:
            return None
        try:
            if not isinstance(cell, str | bytes):
                raise QuantUIError("Give one file's path, or a data URL.")
            if cell not in self._pictures:
                self._pictures[cell] = self._open_picture(cell)
                self._bytes += len(self._pictures[cell].data)
        except QuantUIError as error:
            raise QuantUIError(f"{where} has an image that cannot be used. {error}") from error
        return self._pictures[cell]

    def _open_picture(self, cell: str | bytes) -> Picture:
        if isinstance(cell, bytes):
            return Picture.from_bytes(cell)
        if (cell := cell.strip())[:5].lower() == "data:":
            return Picture.from_data_url(cell)
        if "://" in cell:
            raise QuantUIError("No address is fetched. Save the picture beside the table, and give its name.")
        if self._uploads is None:
            return Picture.from_file(self._path.parent / typed_path(cell.replace("\\", "/")))
        if (name := PureWindowsPath(cell).name) not in self._uploads:
            raise QuantUIError(f"Upload {name!r:.80} with the table, or write the picture as a data URL.")
        # An upload keeps no folders, so cats/1.png and dogs/1.png would be one picture.
        if any(
            isinstance(other, str) and other.strip() != cell and PureWindowsPath(other).name == name
            for other in self._pictures
        ):
            raise QuantUIError(f"Two pictures are named {name!r:.80}. Give each a name of its own.")
        return Picture.from_bytes(self._uploads[name].read_bytes())


def _expected(where: str, cell: Any, match: str, tools: tuple[Tool, ...]) -> Any:
    if cell is None:
        raise QuantUIError(
            f"{where} has nothing in expected, which any reply would pass. Fill it in, or remove the row."
        )
    try:
        if tools and match in ("contains", "exact") and '"name":' in json.dumps(parsed(cell), default=str):
            raise QuantUIError("is a tool call, and cannot be compared as text. Mark it as tool")
        expected = MARKERS[match].read(cell)
    except QuantUIError as error:
        raise QuantUIError(f"{where} expects {cell!r:.80}, which {error}.") from error
    if match == "tool":
        if not tools:
            raise QuantUIError(f"{where} is marked by its tool calls, but offers no tools. Add a column tools.")
        offered = [tool["function"]["name"] for tool in tools]
        if unknown := [call["name"] for call in expected if call["name"] not in offered]:
            raise QuantUIError(f"{where} expects a call of {listed(unknown)}, but offers {listed(offered)}. Mend it.")
    return expected


def _name(typed: str) -> str:
    return "_".join(fold(typed).replace("-", " ").split())


def _is_empty(cell: Any) -> bool:
    """pandas writes NaN for an empty cell. An empty list or object is a value."""
    return math.isnan(cell) if isinstance(cell, float) else not isinstance(cell, list | dict) and is_blank(cell)


def _without_nulls(value: Any) -> Any:
    """Parquet gives every object the keys of all the others in its column."""
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
