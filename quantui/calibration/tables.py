"""A grid of cells as rows: where its header is, if it has one."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from statistics import multimode

from quantui.calibration.columns import (
    Rows,
    fold,
    has_column,
    is_number,
    is_prose,
    names_content,
    names_text,
    word_count,
)
from quantui.calibration.notes import Notes, listed
from quantui.core.errors import QuantUIError
from quantui.core.front_end import remedy

Cells = list[str]

OPENING_ROWS = 40
"""As many as `find_header` needs."""
_HEADER_ROWS, _TITLE_ROWS = 20, 4
_MAX_COLUMNS = 4096
_NAME_CHARACTERS, _NAME_WORDS = 40, 4
_SENTENCE_MARK = re.compile(r"[.?!]$|[。？！，、\n]")
_NOTE = re.compile(r"# .*|.*[:：]")  # Such as `Author:`, with the name in the next cell.
_DIGITS = re.compile(r"\d+")
_ONE_NAME = re.compile(r"[^\W\d]\w*")
_GREETINGS = ("hello", "hi", "hey", "hallo", "hola", "bonjour", "ciao", "thanks")  # The usual prompts of one word.
_TOTALS = ("total", "totals", "grand total", "sum", "summe", "合计", "总计", "合計")


@dataclass(frozen=True)
class TableHeader:
    index: int
    names: Cells
    certain: bool
    """Whether it holds a name that we know or were given."""


def trimmed(cells: Iterable[str]) -> Cells:
    stripped = [cell.strip() for cell in cells]
    while stripped and not stripped[-1]:
        stripped.pop()
    return stripped


def find_header(opening: Sequence[Cells], column: str | None) -> TableHeader | None:
    """Titles and notes may stand above it."""
    rows = [trimmed(cells[:_MAX_COLUMNS]) for cells in opening]
    filled = [index for index, cells in enumerate(rows) if cells]
    if not filled:
        return None
    clear = [index for index in filled[:_HEADER_ROWS] if _stands_clear(rows, index)]
    given = [index for index in clear if column and has_column(rows[index], column)]
    width = max(multimode(_size(rows[index]) for index in filled))
    named = [index for index in clear if names_content(rows[index]) and not _is_labelled_row(rows, index)]
    known = given or [index for index in named if _size(rows[index]) >= min(width, 2)]
    if known:
        index = known[0]
        is_title = _size(rows[index]) == 1 and not (rows[index][-1].islower() and rows[index + 1 : index + 2] != [[]])
        if is_title and known[1:] and not any(rows[index + 1 : known[1]]):  # Such as "Prompts".
            index = known[1]
        return TableHeader(index, rows[index], certain=True)

    # The first row of full width, or else one above it: a header need not name every column.
    first_full = next(index for index in filled if _size(rows[index]) >= width)
    candidates = list(clear) if width == 1 else [index for index in reversed(filled) if index <= first_full]
    if width == 1:  # A title in title case gives way to a name such as "Review Text".
        candidates.sort(key=lambda index: not names_text(rows[index][-1]))
    for index in candidates:
        below = [rows[each] for each in filled if each > index]
        if _size(rows[index]) > 1 or len(rows[index]) == width > 1:  # pandas gives its index no name.
            found = index in clear and _names_columns(rows[index], below)
        else:
            found = width == 1 and _names_a_column(rows[index][-1], below, first=index == filled[0])
        if found:
            return TableHeader(index, rows[index], certain=index in named)
    return None


def table_rows(records: Iterable[tuple[str, Cells]], header: TableHeader | None, source: str, notes: Notes) -> Rows:
    """Every cell stays text: `NA` and `007` are not values."""
    records, names = iter(records), header.names if header else []
    above = [" ".join(cells).strip() for _, cells in islice(records, header.index + 1 if header else 0)][:-1]
    if any(above):
        notes.remark(f"What stands above the header of {source} is not used: {' / '.join(filter(None, above))!r:.200}.")
    if header is None:
        how = remedy(command="add ,column=NAME after the source", page="type it as the column")
        notes.remark(f"{source} has no header, so its first row is data. If that row holds a column's name, {how}.")
    elif not header.certain and _may_be_data(names):
        notes.remark(
            f"{listed(filter(None, names))} is taken for the header of {source}. "
            "If it is data, put a row above that names the column of text `text`."
        )

    keys: Cells = []
    named = set(names)
    for where, record in records:
        cells = trimmed(record)
        if len(cells) > _MAX_COLUMNS:
            raise QuantUIError(f"{where} has over {_MAX_COLUMNS:,} cells. Keep only the columns that are needed.")
        while len(keys) < max(len(cells), len(names)):
            name = names[len(keys)] if len(keys) < len(names) else ""
            keys.append(name if name and name not in keys else f"column {len(keys) + 1}")
        if _is_total(cells):
            notes.remark(f"{where} holds totals, and is not used.")
        if not cells or cells == names or _is_total(cells):  # Files that were joined repeat their header.
            yield where, {}
        else:
            cells += [""] * (len(keys) - len(cells))
            yield where, {key: cell for key, cell in zip(keys, cells, strict=True) if cell or key in named}


def _size(cells: Cells) -> int:
    return sum(map(bool, cells))


def _stands_clear(rows: Sequence[Cells], index: int) -> bool:
    """Whether what is above is a title or is set apart, unlike the rows above a cell that happens to say `text`."""
    above = [cells for cells in rows[:index] if cells and not _NOTE.fullmatch(cells[0])]
    if _size(rows[index]) == 1 and (len(above) > _TITLE_ROWS or any(row[-1].endswith(("?", "？")) for row in above)):
        return False
    return not rows[index - 1] or all(_size(cells) < max(2, _size(rows[index])) for cells in above)


def _recurs(cells: Cells, place: int, below: Sequence[Cells]) -> bool:
    """As a label or an id such as `q1` does down its column, and a name does not."""
    shape = _DIGITS.sub("0", cells[place])
    return any(_DIGITS.sub("0", row[place]) == shape for row in below if place < len(row) and row != cells)


def _is_labelled_row(rows: Sequence[Cells], index: int) -> bool:
    """Whether `text` or `question` is only the label of a row of data."""
    cells = rows[index]
    has_data = any(is_number(cell) or is_prose(cell) for cell in cells)
    places = (place for place, cell in enumerate(cells) if names_content([cell]))
    return has_data and all(_recurs(cells, place, rows[index + 1 :]) for place in places)


def _may_be_data(names: Cells) -> bool:
    if _size(names) > 1:
        return any(word_count(name) > 2 for name in names)
    return not (names_text(names[-1]) and (names[-1].istitle() or " " not in names[-1]))


def _could_be_name(cell: str) -> bool:
    return len(cell) <= _NAME_CHARACTERS and word_count(cell) <= _NAME_WORDS and not _SENTENCE_MARK.search(cell)


def _names_columns(cells: Cells, below: Sequence[Cells]) -> bool:
    def heads_numbers(place: int) -> bool:
        under = [row[place] for row in below if place < len(row) and row[place]]
        is_word = cells[place].isalpha() and len(under) > 1  # Such as `Timestamp` or `ID`.
        return bool(under) and all(is_number(cell) or (is_word and _DIGITS.search(cell)) for cell in under)

    if cells == ["", *map(str, range(len(cells) - 1))]:  # pandas numbers the columns that have no name.
        return True
    words = [place for place, cell in enumerate(cells) if cell and not is_number(cell)]
    short = len(words) == _size(cells) and all(map(_could_be_name, cells))
    short = short and not any(_recurs(cells, place, below) for place in words)
    return short or any(map(heads_numbers, words))


def _names_a_column(cell: str, below: Sequence[Cells], first: bool) -> bool:
    """One word, or a few in title case, over longer text. A script without case does not show the difference."""
    like_name = bool(_ONE_NAME.fullmatch(cell)) or (cell.istitle() and cell.replace(" ", "", 2).isalpha())
    if names_text(cell):
        return like_name or first
    like_name = like_name and cell.lower() != cell.upper() and fold(cell) not in _GREETINGS and _could_be_name(cell)
    return first and like_name and any(not _could_be_name(row[-1]) or len(row[-1]) > 2 * len(cell) for row in below)


def _is_total(cells: Cells) -> bool:
    label, *rest = [cell for cell in cells if cell] or [""]
    return fold(label).rstrip(":") in _TOTALS and bool(rest) and all(map(is_number, rest))
