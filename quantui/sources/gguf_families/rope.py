"""transformers' `rope_parameters` as GGUF's keys and tensors, and the way back."""

import math
from typing import Any

from quantui.sources.gguf_families.family import Config, GgufFile, UnsupportedError

FREQUENCIES = "rope_freqs.weight"
"""What each frequency is divided by."""
LONG_ROPE = {"long_factor": "rope_factors_long.weight", "short_factor": "rope_factors_short.weight"}
ORIGINAL = "original_max_position_embeddings"
PLAIN = ("default", "dynamic", "linear", "yarn")
_PLAIN_YARN = {"attention_factor": None, "mscale": None, "beta_fast": 32, "beta_slow": 1, "truncate": True}
# llama.cpp's converter writes these, though llama.cpp reads none of them for Llama's kin.
_YARN_LABELS = {"extrapolation_factor": "yarn_ext_factor", "attn_factor": "yarn_attn_factor"}
_YARN_LABELS |= {"beta_fast": "yarn_beta_fast", "beta_slow": "yarn_beta_slow"}


def rope_keys(config: Config, size: int, kinds: tuple[str, ...] = PLAIN) -> dict[str, Any]:
    """`size` is how many of a head's channels turn, and `kinds` the scalings that llama.cpp gives the family."""
    rope, stated = config["rope_parameters"], config["max_position_embeddings"]
    kind, trained = rope["rope_type"], int(rope.get(ORIGINAL) or stated)
    usual_yarn = all(rope.get(key) in (None, own) for key, own in _PLAIN_YARN.items())
    if kind not in kinds or (kind == "yarn" and not usual_yarn):
        raise UnsupportedError(f"this model's {kind} RoPE scaling")
    keys: dict[str, Any] = {"rope.freq_base": float(rope["rope_theta"]), "rope.dimension_count": size}
    scaling: dict[str, Any] = {}
    if kind == "dynamic":  # llama.cpp has none, so it agrees only until that starts.
        keys["context_length"] = stated
    if kind in ("linear", "yarn"):
        scaling = {"type": kind, "factor": float(rope["factor"] or stated / trained)}
    if kind == "yarn":
        scaling["original_context_length"] = trained
        scaling |= {key: float(rope[own]) for own, key in _YARN_LABELS.items() if rope.get(own) is not None}
    if kind == "longrope":
        usual = math.sqrt(1 + math.log(max(1, rope.get("factor") or stated / trained)) / math.log(trained))
        scaling = {"original_context_length": trained, "attn_factor": float(rope.get("attention_factor") or usual)}
    return keys | {f"rope.scaling.{key}": value for key, value in scaling.items()}


def with_rope(config: Config, **settings: Any) -> Config:
    """For a family that answers for these settings itself."""
    return {**config, "rope_parameters": {**config["rope_parameters"], **settings}}


def rope_tensors(config: Config, size: int) -> dict[str, list[float]]:
    rope = config["rope_parameters"]
    if rope["rope_type"] == "longrope":
        return {name: list(map(float, rope[own])) for own, name in LONG_ROPE.items()}
    return {FREQUENCIES: _llama3_factors(rope, size)} if rope["rope_type"] == "llama3" else {}


def rope_config(file: GgufFile, size: int) -> dict[str, Any]:
    """The config's `rope_parameters` and `max_position_embeddings`, for heads of this `size`."""
    keys, context = file.keys, file.keys["context_length"]
    turning = keys.get("rope.dimension_count", size)
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base", 10_000.0)}
    rope |= {"partial_rotary_factor": turning / size} if turning != size else {}
    kind, factor = (
        keys.get("rope.scaling.type", "linear"),
        keys.get("rope.scaling.factor", keys.get("rope.scale_linear")),
    )
    trained, gain = keys.get("rope.scaling.original_context_length", context), keys.get("rope.scaling.attn_factor", 1.0)
    scales = kind in ("linear", "yarn") and factor not in (None, 0, 1)
    tensors = [name for name in (FREQUENCIES, *LONG_ROPE.values()) if name in file.shapes]
    if kind not in ("none", "linear", "yarn", "longrope") or (scales and tensors):
        raise UnsupportedError(f"its {kind!s:.40} RoPE scaling")
    if any(file.shapes[name] != (turning // 2,) for name in tensors):
        raise ValueError(f"{tensors[0]} does not have a factor for each frequency")
    if FREQUENCIES in tensors:
        factors = file.values(FREQUENCIES)
        # Long RoPE can state any factors.
        anyhow = {"rope_type": "longrope", ORIGINAL: context, "factor": 1.0, "attention_factor": gain}
        rope |= (gain == 1 and _as_llama3(rope, factors)) or anyhow | dict.fromkeys(LONG_ROPE, factors)
    elif tensors:
        rope |= {"rope_type": "longrope", ORIGINAL: trained, "factor": context / trained, "attention_factor": gain}
        rope |= {own: file.values(name) for own, name in LONG_ROPE.items()}
    elif gain != 1:
        raise UnsupportedError("its RoPE attention factor")
    elif scales and kind == "yarn":
        rope |= {"rope_type": kind, "factor": factor, ORIGINAL: trained}
    elif scales:
        rope |= {"rope_type": kind, "factor": factor}
        context = math.ceil(context / max(1, factor))  # A config states the length before linear scaling.
    return {"rope_parameters": rope, "max_position_embeddings": context}


def _turns(base: float, size: int) -> list[float]:
    """Of each pair of channels, from one position to the next."""
    return [base ** (-pair / size) / math.tau for pair in range(0, size, 2)]


def _llama3_factors(rope: Config, size: int) -> list[float]:
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    shares = ((rope[ORIGINAL] * turns - low) / (high - low) for turns in _turns(rope["rope_theta"], size))
    return [1 / (share + (1 - share) / rope["factor"]) for share in (min(1.0, max(0.0, each)) for each in shares)]


def _as_llama3(rope: Config, factors: list[float]) -> dict[str, Any] | None:
    """The settings that give these factors. Between its two limits, the unscaled share is linear in the frequency."""
    factor, size = max(factors), 2 * len(factors)
    pairs = zip(_turns(rope["rope_theta"], size), factors, strict=True)
    ramp = [(turns, (factor / each - 1) / (factor - 1)) for turns, each in pairs if 1.0001 < each < 0.9999 * factor]
    if len(ramp) < 2 or ramp[0][1] <= ramp[-1][1]:
        return None
    slope = (ramp[0][1] - ramp[-1][1]) / (ramp[0][0] - ramp[-1][0])
    if (start := ramp[-1][0] - ramp[-1][1] / slope) <= 0:
        return None
    high = round(1 + 1 / (slope * start), 3)
    found = {"rope_type": "llama3", "factor": factor, "low_freq_factor": 1.0, "high_freq_factor": max(high, 1.001)}
    found[ORIGINAL] = round(1 / start)
    again = _llama3_factors({**rope, **found}, size)
    return found if all(math.isclose(*pair, rel_tol=1e-5) for pair in zip(again, factors, strict=True)) else None
