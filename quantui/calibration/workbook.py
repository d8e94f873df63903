"""The rows of an Excel workbook."""

import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from quantui.calibration.columns import Rows
from quantui.calibration.notes import Notes, listed
from quantui.calibration.tables import OPENING_ROWS, Cells, find_header, table_rows
from quantui.core.errors import QuantUIError
from quantui.core.units import format_size

if TYPE_CHECKING:
    from openpyxl.worksheet._read_only import ReadOnlyWorksheet

SUFFIXES = (".xlsx", ".xlsm")
MAX_UNPACKED_BYTES = 200_000_000
_EXCEL_ROWS = 1_048_576


def require_unpacks_within(path: Path, most: int) -> None:
    """A workbook is a zip, whose size says nothing of what it holds. zipfile reads no more than a member declares."""
    if path.suffix.lower() not in SUFFIXES:
        return
    with _reading(path), zipfile.ZipFile(path) as archive:
        size = sum(member.file_size for member in archive.infolist())
    if size > most:
        raise QuantUIError(
            f"{path} unpacks to {format_size(size)}, over the limit of {format_size(most)}. Save the sheet as CSV."
        )


def workbook_rows(path: Path, column: str | None, notes: Notes) -> Rows:
    """Of the first sheet with a known header, or else of the one with the most text."""
    import openpyxl
    from openpyxl.worksheet._read_only import ReadOnlyWorksheet

    require_unpacks_within(path, MAX_UNPACKED_BYTES)
    with _reading(path), path.open("rb") as file:
        with warnings.catch_warnings(action="ignore"):  # They are about styles and extensions.
            book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
        sheets = [sheet for sheet in book.worksheets if isinstance(sheet, ReadOnlyWorksheet)]
        openings = {sheet: list(islice(_cells(sheet), OPENING_ROWS)) for sheet in sheets}
        sizes = {sheet: size for sheet in sheets if (size := sum(sum(map(len, row)) for row in openings[sheet]))}
        if not sizes:
            raise QuantUIError(f"{path} is empty. Choose a file that holds some text.")
        headers = {sheet: find_header(openings[sheet], column) for sheet in sizes}
        shown = [sheet for sheet in sizes if sheet.sheet_state == "visible"] or list(sizes)
        known = (sheet for sheet in shown if (header := headers[sheet]) and header.certain)
        chosen = next(known, max(shown, key=sizes.__getitem__))
        if others := [sheet.title for sheet in sizes if sheet is not chosen]:
            notes.remark(f"Of the sheets of {path}, {chosen.title!r} is read, and not {listed(others)}.")
        records = ((f"{path}, row {number},", cells) for number, cells in enumerate(_cells(chosen), start=1))
        yield from table_rows(records, headers[chosen], str(path), notes)


def _cells(sheet: "ReadOnlyWorksheet") -> Iterator[Cells]:
    from openpyxl.utils.escape import unescape

    sheet.reset_dimensions()  # Some programs state them wrongly, which would cut the table short.
    size = 0
    rows = sheet.iter_rows(values_only=True)  # type: ignore[misc, unused-ignore]  # Older stubs mistype it.
    for values in islice(rows, _EXCEL_ROWS):
        cells = ["" if value is None else unescape(str(value)) for value in values]
        size += len(cells) + sum(map(len, cells))
        if size > MAX_UNPACKED_BYTES:  # Any number of cells can share one stored string.
            raise ValueError(f"it holds over {format_size(MAX_UNPACKED_BYTES)} of text")
        yield cells


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except QuantUIError:
        raise
    except Exception as error:  # openpyxl passes on the errors of zipfile, of the XML parser and of its own look-ups
        raise QuantUIError(
            f"{path} cannot be read as a workbook ({error!s:.200}). Save it again with no password, or as CSV."
        ) from error
