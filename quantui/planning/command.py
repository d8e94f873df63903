"""A job as the command that runs it."""

import shlex
from dataclasses import asdict

from quantui.methods.recipe import Recipe


def quantize_command(model: str, output: str, recipe: Recipe, **options: object) -> str:
    """For a POSIX shell. Flags are named as the recipe's fields and the options are; defaults are left out."""
    default = asdict(Recipe())
    settings = {name: value for name, value in asdict(recipe).items() if value != default[name]}
    if recipe.target_size:
        settings["target_size"] = exact_size(recipe.target_size)
    words = ["quantui", "quantize", model, "-o", output]
    for name, value in (settings | options).items():
        flag = "--" + name.replace("_", "-")
        if value is True:
            words.append(flag)
        elif value:
            for each in map(str, value if isinstance(value, tuple) else [value]):
                words += [f"{flag}={each}"] if each.startswith("-") else [flag, each]
    return shlex.join(words)


def exact_size(size: int) -> str:
    unit, factor = ("GB", 10**9) if size >= 10**9 else ("MB", 10**6)
    return f"{size / factor:.9f}".rstrip("0").rstrip(".") + unit
