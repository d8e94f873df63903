"""The rows of a JSON, JSONL, Parquet or Arrow file, read only as far as they are asked for."""

import json
import re
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

from quantui.calibration.columns import Row, Rows
from quantui.calibration.notes import Notes
from quantui.calibration.text import CODE_FENCE, MAX_ROW_CHARACTERS, raw_chunks, read_lines, too_long
from quantui.core.errors import QuantUIError

_JSON_REMEDY = 'Give a list of JSON objects, or one on each line, such as {"text": "..."}.'
_BETWEEN_ROWS = re.compile(rf"(?:[\s,]++|//.*\n|{CODE_FENCE.pattern})*+")
_BATCH_ROWS = 64


def jsonl_rows(path: Path, notes: Notes) -> Rows:
    first = True
    for number, line in enumerate(read_lines(path, notes), start=1):
        where = f"{path}, line {number},"
        if _BETWEEN_ROWS.fullmatch(line):
            yield where, {}
            continue
        try:
            value = json.loads(line.rstrip().removesuffix(","))
        except (ValueError, RecursionError) as error:
            if first and line.lstrip().startswith(("[", "{")):  # Indented JSON, under the wrong suffix.
                yield from json_rows(path, notes)
                return
            cause = f"{_cause(error)}: column {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
            raise QuantUIError(f"{where} is not valid JSON ({cause}). {_JSON_REMEDY}") from error
        first = False
        yield where, _as_row(value, where)


def json_rows(path: Path, notes: Notes) -> Rows:
    """A list of rows, rows one after another, or one object."""
    for line, value in _JsonStream(path, notes).values():
        where = f"{path}, line {line},"
        yield where, _as_row(value, where)


def _as_row(value: Any, where: str) -> Row:
    if isinstance(value, int | float):
        raise QuantUIError(f"{where} is not a JSON object. {_JSON_REMEDY}")
    return value if isinstance(value, dict) else {"text": value}


def _cause(error: json.JSONDecodeError) -> str:
    before, at = error.doc[: error.pos].rstrip(), error.doc[error.pos : error.pos + 1]
    return "a comma after the last item" if before.endswith(",") and at in ("]", "}") else error.msg.removesuffix(" at")


class _JsonStream:
    """Decodes one row at a time, since a list of conversations can run to gigabytes."""

    def __init__(self, path: Path, notes: Notes) -> None:
        self._path, self._chunks = path, raw_chunks(path, notes)
        self._text, self._position, self._line = "", 0, 1

    def values(self) -> Iterator[tuple[int, Any]]:
        """Each with the line that it starts on."""
        in_list = False
        while mark := self._next_mark():
            if mark == "[]"[in_list]:
                in_list = not in_list
                self._position += 1
            else:
                yield self._line, self._decode()
        if in_list:
            raise QuantUIError(f"{self._path} is cut short: its list is never closed. Copy or export it again.")

    def _next_mark(self) -> str:
        while True:
            gap = _BETWEEN_ROWS.match(self._text, self._position)
            self._advance(gap.end() if gap else self._position)
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def _decode(self) -> Any:
        while True:
            try:
                value, end = json.JSONDecoder().raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                line = self._line + self._text.count("\n", self._position, error.pos)
                cut_by_us = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if not (cut_by_us and self._read_more()):
                    raise self._invalid(line, _cause(error)) from error
            except (ValueError, RecursionError) as error:
                raise self._invalid(self._line, error) from error
            else:
                self._advance(end)
                return value

    def _invalid(self, line: int, cause: object) -> QuantUIError:
        return QuantUIError(f"{self._path}, line {line}, is not valid JSON ({cause}). {_JSON_REMEDY}")

    def _advance(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        """Doubles what is at hand, so that a long row is not decoded over and over."""
        parts = [self._text[self._position :]]
        if len(parts[0]) > MAX_ROW_CHARACTERS:
            raise too_long(self._path, self._line)
        wanted = len(parts[0])
        while wanted >= 0 and (chunk := next(self._chunks, "")):
            parts.append(chunk)
            wanted -= len(chunk)
        self._text, self._position = "".join(parts), 0
        return len(parts) > 1


def arrow_rows(path: Path) -> Rows:
    """Of Parquet, or of what `Dataset.save_to_disk` writes."""
    import pyarrow
    from pyarrow import parquet

    numbers = count(1)
    try:
        with path.open("rb") as file:
            if path.suffix.lower() == ".parquet":
                batches = parquet.ParquetFile(file, buffer_size=1 << 20).iter_batches(_BATCH_ROWS, use_threads=False)
            else:
                batches = pyarrow.ipc.open_stream(file)
            for batch in batches:
                batch.validate(full=True)
                for row in batch.to_pylist():
                    yield f"{path}, row {next(numbers)},", row
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise QuantUIError(f"{path} cannot be read as a table ({error}). Copy or export it again.") from error
