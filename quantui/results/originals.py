"""Opens the model that a result was made from, with the base that it was given if it is an adapter."""

import os
from pathlib import Path

from quantui.core.errors import QuantUIError
from quantui.core.front_end import remedy
from quantui.results.record import Record, Score
from quantui.sources.adapter import MissingBaseError
from quantui.sources.source import Source, inspect_source


def recorded_original(origin: Record | Score, trust_remote_code: bool, base: str | Path | None = None) -> Source:
    """`base` takes the place of the recorded one."""
    base = _recorded_base(origin) if base is None else base
    return inspect_source(origin.source, origin.revision, trust_remote_code=trust_remote_code, base=base)


def named_original(
    origin: Record | Score | None, typed: str | Path, trust_remote_code: bool, base: str | Path | None = None
) -> Source:
    """It may be the recorded adapter in a new place, which still lacks its base."""
    try:
        return inspect_source(typed, trust_remote_code=trust_remote_code, base=base)
    except MissingBaseError:
        if base is not None or (base := _recorded_base(origin)) is None:
            raise
        return inspect_source(typed, trust_remote_code=trust_remote_code, base=base)


def _recorded_base(origin: Record | Score | None) -> str | None:
    base = origin.base if isinstance(origin, Record) else None
    if base and Path(base).is_absolute() and not os.path.exists(base):  # noqa: PTH110 - it never raises.
        how = remedy(command="Name its new place with --base.", page="Put it back, or run `quantui eval` with --base.")
        raise QuantUIError(f"The base of its original is no longer at {base}. {how}")
    return base
