"""Sizes and durations, as people write and read them."""

import re
import unicodedata

from quantui.core.errors import QuantUIError
from quantui.core.paths import unquote

_SIZE = re.compile(r"(\d{1,18}(?:\.\d*)?|\.\d+)\s*([kmgt])(i?)b?", re.IGNORECASE)
_BYTES = re.compile(r"(\d{4,18})\s*b(?:ytes)?", re.IGNORECASE)  # With fewer digits, as in 7B, it counts parameters.


def parse_size(size: str | int) -> int:
    """Bytes in `900MB`, `2gb`, `2 GiB` or `250000000B`. An integer is already bytes."""
    count = size if isinstance(size, int) else 0
    text = unquote(unicodedata.normalize("NFKC", size)) if isinstance(size, str) else ""
    if match := _BYTES.fullmatch(text):
        count = int(match[1])
    elif match := _SIZE.fullmatch(text):
        number, prefix, binary = match.groups()
        count = round(float(number) * (1024 if binary else 1000) ** ("kmgt".index(prefix.lower()) + 1))
    if count <= 0:
        raise QuantUIError(f"{size!r} is not a size. Write a number and a unit, such as 900MB, 1.5GB or 2GiB.")
    return count


def format_size(size: float) -> str:
    for unit, factor in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)):
        if size >= factor:
            return f"{size / factor:.{1 if size < 100 * factor else 0}f} {unit}"
    return f"{size / 1e3:.0f} kB"


def format_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    minutes = round(seconds / 60)
    return f"{minutes} min" if minutes < 90 else f"{minutes // 60} h {minutes % 60:02d} min"
