"""The name of a queued job's result."""

import re
from collections.abc import Iterable
from itertools import count

from quantui.core.units import format_size
from quantui.formats.registry import DEFAULT_FORMAT
from quantui.methods.recipe import Recipe

_MAX_STEM = 60


def free_name(model: str, recipe: Recipe, taken: Iterable[str]) -> str:
    source = re.split(r"[/\\]", model.rstrip("/\\"))[-1]
    stem = re.sub(r"[^\w.-]+", "-", source)[:_MAX_STEM].strip(".-") or "model"
    target = recipe.target_size
    size = format_size(target).replace(".0 ", "").replace(" ", "") if target else f"{recipe.bits}bit"
    base = f"{stem}-{recipe.method}-{size}"
    if recipe.format != DEFAULT_FORMAT:
        base += f"-{recipe.format}"
    folded = {name.casefold() for name in taken}  # Some file systems ignore letter case.
    names = (base if number == 1 else f"{base}-{number}" for number in count(1))
    return next(name for name in names if name.casefold() not in folded)
