"""The sizes of one job, as people write and read them."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import replace

from quantui.core.errors import QuantUIError
from quantui.core.paths import unquote
from quantui.core.units import parse_size
from quantui.methods.recipe import Recipe

SizeChoice = str | int
"""A GGUF type's name, or a target in bytes."""

_BETWEEN_SIZES = re.compile(r";|(?<!\d),|,(?!\d)|(?<=[bB])\s+(?=[\d.])")
# Elsewhere a comma between digits is as likely a decimal mark, or a list with one unit for all.
_WITH_THOUSANDS = re.compile(r"\d{1,3}(,\d{3})+\s*k?b|\d,\d{3}\s*mi?b?", re.IGNORECASE)


def parse_targets(typed: str | int | Iterable[str | int]) -> list[int]:
    """Bytes in `250MB,200MB`, `250,000,000B` or a list of such."""
    if not isinstance(typed, Iterable):
        return [parse_size(typed)]
    if not isinstance(typed, str):
        return [size for each in typed for size in parse_targets(each)]
    parts = [part.strip() for part in _BETWEEN_SIZES.split(unquote(unicodedata.normalize("NFKC", typed)))]
    for part in parts:
        if "," in part and not _WITH_THOUSANDS.fullmatch(part):
            raise QuantUIError(
                f"{part!r:.80} could be one size or several. Write a size without a comma, such as 1.5GB or 1500MB, "
                "and give each of several its own unit, as in 250MB,200MB."
            )
    return [parse_size(part.replace(",", "")) for part in parts if part] or [parse_size(typed)]


def size_of(recipe: Recipe) -> SizeChoice | None:
    return recipe.gguf_type or recipe.target_size


def mixes_gguf_types(recipe: Recipe) -> bool:
    return recipe.format == "gguf" and recipe.mixes_types


def with_size(recipe: Recipe, size: SizeChoice) -> Recipe:
    if isinstance(size, str):
        return replace(recipe, gguf_type=size, target_size=None)
    return replace(recipe, gguf_type=None, target_size=size)


def size_name(size: SizeChoice | None) -> str:
    """`Q4_K_M` or `250MB`: exact, so that no two sizes share a name, and fit for a file's."""
    if not isinstance(size, int):
        return size or ""
    unit, factor = ("GB", 10**9) if size >= 10**9 else ("MB", 10**6) if size >= 10**6 else ("kB", 10**3)
    return f"{size / factor:.9f}".rstrip("0").rstrip(".") + unit
