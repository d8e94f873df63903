"""How much of a cache a text can reuse."""

from collections.abc import Sequence


def shared_length(cached: Sequence[object], tokens: Sequence[object]) -> int:
    """Of the longest prefix of both."""
    shorter = min(len(cached), len(tokens))
    # Most often they part near the end, and slices compare many times faster than items.
    start = next((length for length in (shorter, max(0, shorter - 32)) if cached[:length] == tokens[:length]), 0)
    return next((index for index in range(start, shorter) if cached[index] != tokens[index]), shorter)
