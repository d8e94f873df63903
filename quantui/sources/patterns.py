"""Regular expressions that come with a model, and so could be written to run for hours."""

import math
import re

import regex

from quantui.core.errors import QuantUIError

_MAX_CHARACTERS = 100_000
_MAX_REPEATS = 10_000
_SECONDS = 1


def matches(pattern: str, module: str, where: str) -> bool:
    """From the start of the module's name. `where` is the setting that gave the pattern."""
    try:
        # Compiling unrolls counted repeats, and no timeout covers that.
        repeats = (max(1, int(count)) for count in re.findall(r"\{(\d+)", pattern))
        if len(pattern) > _MAX_CHARACTERS or math.prod(repeats) > _MAX_REPEATS:
            raise ValueError("it is too long")
        return bool(regex.match(pattern, module, timeout=_SECONDS))
    except (regex.error, TimeoutError, ValueError, RecursionError) as error:
        raise QuantUIError(f"The pattern {pattern!r:.80} in {where} cannot be used ({error}). Mend it.") from error
