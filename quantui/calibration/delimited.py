"""The rows of a CSV or TSV file, as spreadsheets save them. Every cell stays text: `NA` and `007` are not values."""

import csv
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from quantui.calibration.rows import Rows, names_content
from quantui.calibration.text import MAX_ROW_CHARACTERS, read_lines
from quantui.errors import QuantUIError

_DELIMITERS = ",;\t|"
# With one column there is nothing to separate, and spreadsheets quote only their own delimiter.
_NO_DELIMITER = "\x1f"
_LINES_SEARCHED = 20
_COLUMN_NAME = re.compile(r"[^\W\d]\w{0,39}")


def delimited_rows(path: Path, column: str | None) -> Rows:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    lines = (line for _, line in read_lines(path))
    opening = list(islice(lines, _LINES_SEARCHED))
    skipped, delimiter, names = _find_header(path, opening, column)
    header = opening[skipped - 1]
    spaced = header.count(delimiter) == header.count(f"{delimiter} ") > 0  # As a table is typed by hand.
    records = _records(path, chain(opening[skipped:], lines), delimiter, spaced, skipped)
    for number, cells in records:
        where = f"{path}, line {number},"
        if _trimmed(cells) == names:  # Files that were joined repeat their header.
            continue
        if len(_trimmed(cells)) > len(names):
            raise QuantUIError(
                f"{where} has {len(_trimmed(cells))} cells under {len(names)} column names. "
                f"Put quotes round text that holds {delimiter!r}."
            )
        yield where, {name: cell for name, cell in zip(names, chain(cells, [""] * len(names)), strict=False) if name}


def _records(
    path: Path, lines: Iterator[str], delimiter: str, spaced: bool, skipped: int
) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    start = skipped + 1
    try:
        for cells in reader:
            yield start, cells
            start = skipped + reader.line_num + 1
    except csv.Error as error:
        raise QuantUIError(
            f'{path}, line {start}, has a quote that does not close its cell ({error}). Write a quote as "" '
            "inside a quoted cell, or save the table as JSONL."
        ) from error


def _find_header(path: Path, lines: list[str], column: str | None) -> tuple[int, str, list[str]]:
    """How many lines end with the header, its delimiter, and its names. Titles and notes may stand above it."""
    filled = [(index + 1, *_split(line)) for index, line in enumerate(lines) if line.strip(f'{_DELIMITERS}" \n')]
    if not filled:
        raise QuantUIError(f"{path} is empty. Choose a file that holds some text.")
    for end, delimiter, names in filled:
        above = (_cells(line, delimiter) for line in lines[: end - 1])
        if names_content(names, column) and all(sum(map(bool, cells)) < max(2, len(names)) for cells in above):
            return end, delimiter, _distinct(path, names)
    end, delimiter, names = filled[0]
    if len(names) == 1 and not _COLUMN_NAME.fullmatch(names[0]):
        raise QuantUIError(
            f"{path} starts with {names[0]!r:.60}, which is not a row of column names. "
            "Put one first, with `text` above the text."
        )
    return end, delimiter, _distinct(path, names)


def _split(line: str) -> tuple[str, list[str]]:
    delimiter = max(_DELIMITERS, key=lambda each: len(_cells(line, each)))
    cells = _cells(line, delimiter)
    return (delimiter if len(cells) > 1 else _NO_DELIMITER), _trimmed(cells)


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line.rstrip("\n")], delimiter=delimiter, skipinitialspace=True), [])


def _trimmed(cells: list[str]) -> list[str]:
    stripped = [cell.strip() for cell in cells]
    while stripped and not stripped[-1]:
        stripped.pop()
    return stripped


def _distinct(path: Path, names: list[str]) -> list[str]:
    named = [name for name in names if name]
    if len(set(named)) < len(named):
        twice = next(name for name in named if named.count(name) > 1)
        raise QuantUIError(f"{path} has two columns named {twice!r:.60}. Rename one.")
    return names
