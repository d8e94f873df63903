"""Continues a sequence from the model's own cache, of whatever kind."""

from typing import Any

from torch import Tensor

_NAMES = ("cache", "past_key_values", "state")

Held = tuple[str, Any]
"""A cache, and the name by which its model takes it back."""


def continued(
    model: Any, tokens: Tensor, held: Held | None, keep: bool = True, **more: Any
) -> tuple[Tensor, Held | None]:
    """The logits after each of `tokens`, and the cache that now holds them too."""
    output = model(input_ids=tokens[None], use_cache=keep, **dict([held] if held else []), **more)
    return output.logits, next(((name, output[name]) for name in _NAMES if name in output), None)
