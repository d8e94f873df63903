"""A config's RoPE settings in any of their spellings, and how many positions they let a model read."""

from collections.abc import Mapping
from typing import Any

_ORIGINAL = "original_max_position_embeddings"
_FROM_ORIGINAL = ("yarn", "llama3", "longrope")
_MAX_POSITIONS = 1 << 24


def rope_parameters(config: Mapping[str, Any]) -> dict[str, Any]:
    """What transformers makes `config.rope_parameters`, for a model whose blocks all rotate alike."""
    given = config.get("rope_scaling") or config.get("rope_parameters")
    rope = dict(given) if isinstance(given, dict) else {}
    rope.setdefault("rope_type", rope.get("type", "default"))
    rope.setdefault("rope_theta", config.get("rope_theta", 10_000.0))
    if config.get("partial_rotary_factor") is not None:
        rope.setdefault("partial_rotary_factor", config["partial_rotary_factor"])
    if rope["rope_type"] in _FROM_ORIGINAL:
        rope[_ORIGINAL] = config.get(_ORIGINAL, rope.get(_ORIGINAL, config.get("max_position_embeddings")))
    return rope


def stretched(stated: int, rope: Mapping[str, Any]) -> int:
    """The positions that a model reads. Its config may state the maximum from before scaling, or from after."""
    if by_layer := [each for each in rope.values() if isinstance(each, dict)]:
        # Gemma 3, which scales some layers linearly, states the maximum after scaling.
        return max(stretched(stated, each) if _ORIGINAL in each else stated for each in by_layer)
    kind, factor, original = rope.get("rope_type"), rope.get("factor"), rope.get(_ORIGINAL) or stated
    if kind == "dynamic":  # It starts at the stated maximum, whatever else the settings say.
        original = stated
    elif kind not in ("linear", *_FROM_ORIGINAL):
        return stated
    if not (isinstance(factor, int | float) and isinstance(original, int | float)):
        return stated
    if kind in ("llama3", "longrope") and stated > original:  # Their factor need not be the ratio of the two.
        return stated
    return max(stated, int(min(original * factor, _MAX_POSITIONS)))


def steady_positions(stated: int, rope: Mapping[str, Any]) -> int | None:
    """The length past which the frequencies change with the text's length, if they ever do."""
    limits = [steady_positions(stated, each) for each in rope.values() if isinstance(each, dict)]
    if rope.get("rope_type") == "dynamic":
        limits.append(stated)
    elif rope.get("rope_type") == "longrope" and isinstance(rope.get(_ORIGINAL), int):
        limits.append(rope[_ORIGINAL])
    return min(filter(None, limits), default=None)
