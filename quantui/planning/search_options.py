"""The options of a search for the smallest size that keeps a task's score, as people write them."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from typing import Any

from quantui.core.errors import QuantUIError, require_choice
from quantui.core.paths import unquote
from quantui.core.scheme import BIT_WIDTHS
from quantui.core.units import parse_size
from quantui.formats.gguf.mixes import USUAL_NAMES
from quantui.methods.recipe import Recipe
from quantui.planning.size_options import parse_types
from quantui.planning.sizes import parse_targets, size_name, with_size

DEFAULT_SHARE = 0.98
_NEED_A_TASK = ("keep_score", "among", "match", "max_tokens", "reasoning")
_WIDTH = re.compile(r"(\d)(?:[ -]?bits?)?", re.IGNORECASE)
_WIDTHS = re.compile(r"\d(,\d)+")
# Any other comma between digits is left for `parse_targets` to judge.
_BETWEEN = re.compile(r";|(?<!\d),|,(?!\d)|(?<=_\d),")


def search_settings(options: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a `JobSpec`'s fields that are not as they were given."""
    if options.get("task") is None:
        if given := [name for name in _NEED_A_TASK if options.get(name) not in (None, (), [])]:
            raise QuantUIError(f"The {given[0].replace('_', '-')} option is for a search of sizes. Add --task FILE.")
        return {}
    if given := [name for name in ("bits", "target_size", "gguf_type") if options.get(name) is not None]:
        raise QuantUIError(
            f"With a task, the search chooses the size. Leave out the {given[0].replace('_', '-')} option, "
            "or list the sizes to try with --among."
        )
    among = tuple(dict.fromkeys(parse_among(options.get("among") or ())))
    settings: dict[str, Any] = {"task": str(options["task"]), "among": among}
    settings["keep_score"] = parse_share(options.get("keep_score", DEFAULT_SHARE))
    if types := [name for name in among if name in USUAL_NAMES]:
        if (format := options.get("format", "gguf")) != "gguf":
            raise QuantUIError(
                f"{types[0]} is a GGUF type, which the {format} format cannot hold. "
                "Choose the gguf format, or try widths and target sizes, such as 4bit,900MB."
            )
        settings["format"] = format
    return settings


def parse_share(typed: object) -> float:
    """Of `0.98` or `98%`."""
    text = unquote(unicodedata.normalize("NFKC", str(typed))).replace(",", ".")
    with suppress(ArithmeticError):  # In decimals, 98.6% is exactly 0.986.
        if 0 < (share := float(Decimal(text.removesuffix("%").strip()) / (100 if text.endswith("%") else 1))) <= 1:
            return share
    raise QuantUIError(f"{str(typed)!r:.80} is no share of a score. Give one above 0 and up to 1, such as 0.98 or 98%.")


def parse_percentage(typed: object) -> float:
    """The share, of a field that asks for it in percent."""
    try:
        return parse_share(f"{str(typed).strip().removesuffix('%')}%")
    except QuantUIError:
        raise QuantUIError("The score to keep is a percentage. Give one above 0 and up to 100, such as 98.") from None


def parse_among(typed: object) -> list[str]:
    """The sizes' names in `3bit,4bit,250MB,Q5_K_M`, or in a list of such."""
    if isinstance(typed, Iterable) and not isinstance(typed, str):
        return [name for each in typed for name in parse_among(each)]
    text = unquote(unicodedata.normalize("NFKC", str(typed)))
    parts = text.split(",") if _WIDTHS.fullmatch(text) else _BETWEEN.split(text)
    return [name for part in map(str.strip, parts) if part for name in _names_in(part)]


def width_name(bits: int) -> str:
    return f"{bits}-bit"


def recipe_at(recipe: Recipe, name: str) -> Recipe:
    """`name` is as `parse_among` gives it."""
    if width := _WIDTH.fullmatch(name):
        return replace(recipe, bits=int(width[1]))
    return with_size(recipe, name if name in USUAL_NAMES else parse_size(name))


def _names_in(part: str) -> list[str]:
    if width := _WIDTH.fullmatch(part):
        require_choice("bit width", int(width[1]), BIT_WIDTHS)
        return [width_name(int(width[1]))]
    if part[0].isalpha():
        return parse_types(part)
    return list(map(size_name, parse_targets(int(part) if part.isdecimal() and len(part) > 3 else part)))
