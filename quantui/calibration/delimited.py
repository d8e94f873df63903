"""The rows of a CSV or TSV file, as spreadsheets save them and as people type them."""

import csv
import re
from collections.abc import Iterable, Iterator
from enum import IntEnum
from itertools import chain, dropwhile, islice
from pathlib import Path
from typing import TYPE_CHECKING

from quantui.calibration.columns import Rows
from quantui.calibration.notes import Notes
from quantui.calibration.tables import OPENING_ROWS, Cells, TableHeader, find_header, table_rows, trimmed
from quantui.calibration.text import MAX_ROW_CHARACTERS, read_lines
from quantui.core.errors import QuantUIError

if TYPE_CHECKING:
    from _csv import Reader

# With one column there is nothing to separate, and spreadsheets quote only their own delimiter.
_NO_DELIMITER = "\x1f"
_DELIMITERS = f"\t;,|{_NO_DELIMITER}"
_DECLARED = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)
_PLURAL_TITLE = re.compile(r"[A-Z]\w+[sS]")
_SAMPLE_CHARACTERS = 1_000_000
_OPENING_QUOTE = re.compile(r'(?<![^\t\n]) *+"')
_QUOTED_CELL = re.compile(rf'{_OPENING_QUOTE.pattern}(?:[^"]++|"")*+"(?![^\t\n])')
_OPEN_CELL = re.compile(rf'{_OPENING_QUOTE.pattern}(?:[^"]++|"")*+\Z')
_Evidence = IntEnum("_Evidence", "NONE ONE_COLUMN EVEN_ROWS ONE_NAME NAMES ONE_KNOWN_NAME KNOWN_NAMES")


def delimited_rows(path: Path, column: str | None, notes: Notes) -> Rows:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    lines, sample, characters = read_lines(path, notes), [], 0
    while characters < _SAMPLE_CHARACTERS and (line := next(lines, "")):
        sample.append(line)
        characters += len(line)
    delimiters = _DELIMITERS
    if sample and (declared := _DECLARED.fullmatch(sample[0])):
        delimiters, sample[0] = declared[1], "\n"
    if not "".join(sample).strip(f'{delimiters}" \n'):
        raise QuantUIError(f"{path} is empty. Choose a file that holds some text.")

    lines, sample = chain(sample, lines), [line[:_SAMPLE_CHARACTERS] for line in sample]
    delimiter = max(delimiters, key=lambda each: _fit(sample, each, column))
    quoted = _uses_quotes(sample, delimiter)
    opening = _opening(sample, delimiter, quoted)
    header = find_header(opening, column)
    width = len(opening[header.index]) if header else 0
    records = _records(path, lines, delimiter, quoted)
    yield from table_rows(_within(records, header, width, delimiter), header, str(path), notes)


def _reader(lines: Iterable[str], delimiter: str, quoted: bool, strict: bool) -> "Reader":
    return csv.reader(
        lines, delimiter=delimiter, quotechar='"' if quoted else None, skipinitialspace=True, strict=strict
    )


def _opening(sample: list[str], delimiter: str, quoted: bool) -> list[Cells]:
    return list(islice(_reader(sample, delimiter, quoted, strict=False), OPENING_ROWS))


def _fit(sample: list[str], delimiter: str, column: str | None) -> tuple[_Evidence, int]:
    """How surely a delimiter is the file's. Prose is full of commas, so the header counts for more than the rows."""
    opening = _opening(sample, delimiter, _uses_quotes(sample, delimiter))
    header = find_header(opening, column)
    if delimiter == _NO_DELIMITER:
        if header and header.certain and not _PLURAL_TITLE.fullmatch(header.names[0]):
            return _Evidence.ONE_KNOWN_NAME, 1
        return _Evidence.ONE_NAME if header else _Evidence.ONE_COLUMN, 1
    rows = [cells for cells in opening[header.index if header else 0 :] if trimmed(cells)]
    width = len(rows[0]) if rows else 0
    if width > 1 and header and header.certain:
        return _Evidence.KNOWN_NAMES, width
    if width < 2 or sum(len(cells) == width or (bool(header) and len(cells) > 1) for cells in rows) * 2 <= len(rows):
        return _Evidence.NONE, 0
    text = sample[header.index] if header else "".join(sample[:OPENING_ROWS])
    as_in_prose = delimiter != "\t" and text.count(delimiter) == text.replace("\xa0", " ").count(f"{delimiter} ")
    if header:
        return _Evidence.EVEN_ROWS if as_in_prose else _Evidence.NAMES, width
    return _Evidence.NONE if as_in_prose else _Evidence.EVEN_ROWS, width


def _uses_quotes(sample: list[str], delimiter: str) -> bool:
    """Many programs write a TSV file or a list without quoting, and then a quote mark is only text."""
    text = "".join(sample)
    if delimiter not in ("\t", _NO_DELIMITER) or '"' not in text:
        return True
    rest = _QUOTED_CELL.sub("", text)
    if len(text) >= _SAMPLE_CHARACTERS:  # The sample may end inside a quoted cell.
        rest = _OPEN_CELL.sub("", rest)
    if _OPENING_QUOTE.search(rest):
        return False
    tabs = [line.count(delimiter) for line in sample if not line.isspace()]
    every_line_a_row = len(set(dropwhile(lambda count: not count, tabs))) == 1
    merges_rows = '""' not in text and any("\n" in cell and "\t" in cell for cell in _QUOTED_CELL.findall(text))
    return not (every_line_a_row and (merges_rows or '"' in rest))


def _records(path: Path, lines: Iterator[str], delimiter: str, quoted: bool) -> Iterator[tuple[str, Cells]]:
    reader, start = _reader(lines, delimiter, quoted, strict=True), 1
    try:
        for cells in reader:
            yield f"{path}, line {start},", cells
            start = reader.line_num + 1
    except csv.Error as error:
        raise QuantUIError(
            f'{path}, line {start}, has a quote that does not close its cell ({error}). Write a quote as "" '
            "inside a quoted cell, or save the table as JSONL."
        ) from error


def _within(
    records: Iterator[tuple[str, Cells]], header: TableHeader | None, width: int, delimiter: str
) -> Iterator[tuple[str, Cells]]:
    """A row wider than the header has had a cell cut in two."""
    for index, (where, cells) in enumerate(records):
        if header and index > header.index and len(trimmed(cells)) > width:
            raise QuantUIError(
                f"{where} has {len(trimmed(cells))} cells under {width} column names. "
                f"Put quotes round text that holds {delimiter!r}."
            )
        yield where, cells
