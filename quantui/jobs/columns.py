"""Which of several sources the page's one Column field is meant for."""

from collections.abc import Sequence

from quantui.calibration.sources import check_sources, parse_source
from quantui.core.errors import QuantUIError
from quantui.core.paths import unquote


def with_columns(sources: Sequence[str], typed: str, purpose: str = "calibration") -> tuple[str, ...]:
    """Each table takes the first that it has of the names in `typed`, which semicolons part. Plain text takes none."""
    if not (whole := unquote(typed)):
        return tuple(sources)
    tables = [source for source in sources if parse_source(source, purpose).kind != "text"]
    found = {}
    if len(tables) > 1:
        names = list(dict.fromkeys([whole, *filter(None, map(unquote, whole.split(";")))]))
        found = {table: named for table in tables if (named := _with_first_present(table, names))}
    # A name that no table has is given to all, so that it is refused with the columns that there are.
    chosen = found or {table: _with_column(table, whole) for table in tables}
    return tuple(chosen.get(source, source) for source in sources)


def _with_first_present(table: str, names: list[str]) -> str | None:
    for name in names:
        try:
            check_sources([named := _with_column(table, name)])
        except QuantUIError:
            continue
        return named
    return None


def _with_column(source: str, column: str) -> str:
    return f"{source},column={column}"
