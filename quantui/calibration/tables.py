"""A grid of cells as rows: where its header is, if it has one."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from statistics import multimode

from quantui.calibration.columns import Rows, fold, has_column, is_number, names_content, names_text, word_count
from quantui.calibration.notes import Notes
from quantui.errors import QuantUIError
from quantui.front_end import remedy

Cells = list[str]

OPENING_ROWS = 40
"""As many as `find_header` needs."""
_HEADER_ROWS = 20
_MAX_COLUMNS = 4096
_NAME_CHARACTERS, _NAME_WORDS = 40, 4
_SENTENCE_MARK = re.compile(r"[.?!]$|[。？！，、\n]")
_ONE_NAME = re.compile(r"[^\W\d]\w*")
_GREETINGS = ("hello", "hi", "hey", "hallo", "hola", "bonjour", "ciao", "thanks")  # The usual prompts of one word.
_TOTALS = ("total", "totals", "grand total", "sum", "summe", "合计", "总计", "合計")


@dataclass(frozen=True)
class Header:
    index: int
    names: Cells
    certain: bool
    """Whether it holds a name that we know or were given."""


def trimmed(cells: Iterable[str]) -> Cells:
    stripped = [cell.strip() for cell in cells]
    while stripped and not stripped[-1]:
        stripped.pop()
    return stripped


def find_header(opening: Sequence[Cells], column: str | None) -> Header | None:
    """Titles and notes may stand above it."""
    rows = [trimmed(cells[:_MAX_COLUMNS]) for cells in opening]
    filled = [index for index, cells in enumerate(rows) if cells]
    if not filled:
        return None
    clear = [index for index in filled[:_HEADER_ROWS] if _stands_clear(rows, index)]
    given = [index for index in clear if column and has_column(rows[index], column)]
    width = max(multimode(_size(rows[index]) for index in filled))
    known = given or [index for index in clear if names_content(rows[index]) and _size(rows[index]) >= min(width, 2)]
    if known:
        index = known[0]
        if known[1:2] == [index + 2] and _size(rows[index]) == 1 and not rows[index + 1]:  # A title such as "Prompts".
            index = known[1]
        return Header(index, rows[index], certain=True)

    # The first row of full width, or else one above it: a header need not name every column.
    first_full = next(index for index in filled if _size(rows[index]) >= width)
    candidates = filled[:_HEADER_ROWS] if width == 1 else [index for index in reversed(filled) if index <= first_full]
    if width == 1:  # A title in title case gives way to a name such as "Review Text".
        candidates.sort(key=lambda index: not names_text(rows[index][-1]))
    for index in candidates:
        below = [rows[each] for each in filled if each > index]
        if _size(rows[index]) > 1:
            found = index in clear and _names_columns(rows[index], below)
        else:
            found = width == 1 and _names_a_column(rows[index][-1], below, first=index == filled[0])
        if found:
            return Header(index, rows[index], certain=False)
    return None


def table_rows(records: Iterable[tuple[str, Cells]], header: Header | None, source: str, notes: Notes) -> Rows:
    """Every cell stays text: `NA` and `007` are not values."""
    records, names = iter(records), header.names if header else []
    above = [" ".join(cells).strip() for _, cells in islice(records, header.index + 1 if header else 0)][:-1]
    if any(above):
        notes.remark(f"What stands above the header of {source} is not used: {' / '.join(filter(None, above))!r:.200}.")
    if header is None:
        how = remedy(command="add ,column=NAME after the source", page="type it as the column")
        notes.remark(f"{source} has no header, so its first row is data. If that row holds a column's name, {how}.")
    elif _size(names) == 1 and not (header.certain or names_text(names[-1])):
        notes.remark(f"{names[-1]!r} is taken for the header of {source}. If it is data, put a row with `text` above.")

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
    return not rows[index - 1] or all(_size(cells) < max(2, _size(rows[index])) for cells in rows[:index])


def _could_be_name(cell: str) -> bool:
    return len(cell) <= _NAME_CHARACTERS and word_count(cell) <= _NAME_WORDS and not _SENTENCE_MARK.search(cell)


def _names_columns(cells: Cells, below: Sequence[Cells]) -> bool:
    def heads_numbers(place: int) -> bool:
        under = [row[place] for row in below if place < len(row) and row[place]]
        return bool(under) and all(map(is_number, under))

    words = [place for place, cell in enumerate(cells) if cell and not is_number(cell)]
    short = len(words) == _size(cells) and all(map(_could_be_name, cells))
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
