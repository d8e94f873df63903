"""A model as llama.cpp must be told of it, from its config and tokenizer files. Refuses what it would run wrongly."""

import math
from collections.abc import Mapping
from typing import Any

from quantui.checkpoint.gguf.description import Description
from quantui.checkpoint.source import Source, fetch_side_files
from quantui.errors import QuantUIError
from quantui.families.architecture import Architecture
from quantui.families.layout import ATTENTION, BRANCHES, EMBEDDING, FINAL_NORM, HEAD, MLP, block_name

_ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
_PLAIN_YARN = {"attention_factor": None, "mscale": None, "beta_fast": 32, "beta_slow": 1, "truncate": True}


def describe_for_gguf(source: Source, shape: Architecture) -> Description:
    """Downloads the tokenizer, if need be."""
    from quantui.checkpoint.gguf.vocabulary import tokenizer_keys  # Spares other formats the `gguf` package's import.

    config = source.config
    if shape.model_type not in _ARCHITECTURES:
        raise _refusal(f"the {shape.model_type} architecture")
    if config.get("hidden_act", "silu") not in ("silu", "swish"):
        raise _refusal(f"the {config['hidden_act']} activation")
    if shape.model_type == "qwen2" and shape.heads * shape.head_dim != shape.hidden:
        raise _refusal("a Qwen2 model whose heads do not add up to its width")
    if shape.model_type == "qwen3" and config.get("attention_bias"):
        raise _refusal("a Qwen3 model with attention biases")
    name = _ARCHITECTURES[shape.model_type]
    try:
        rope, factors = _rope(config, shape)
        settings = rope | {
            "vocab_size": shape.vocab,
            "block_count": shape.blocks,
            "context_length": _context(config, shape),
            "embedding_length": shape.hidden,
            "feed_forward_length": shape.intermediate,
            "attention.head_count": shape.heads,
            "attention.head_count_kv": shape.kv_heads,
            "attention.key_length": shape.head_dim,
            "attention.value_length": shape.head_dim,
            "attention.layer_norm_rms_epsilon": float(config.get("rms_norm_eps", 1e-6)),
        }
    except (LookupError, TypeError, ValueError, ArithmeticError) as error:
        raise QuantUIError(f"A setting in the config of {source.name} is malformed ({error!r}). Mend it.") from error
    fetch_side_files(source)
    keys = {f"{name}.{key}": value for key, value in settings.items()} | tokenizer_keys(source, shape.vocab)
    return Description(name, shape.head_dim, keys, _tensors(config, shape), factors)


def _context(config: Mapping[str, Any], shape: Architecture) -> int:
    """llama.cpp gives these families no sliding window, so it agrees with them only within one."""
    slides = shape.model_type == "mistral" or (shape.model_type != "llama" and config.get("use_sliding_window"))
    return min(shape.max_positions, int((slides and config.get("sliding_window", 4096)) or shape.max_positions))


def _rope(config: Mapping[str, Any], shape: Architecture) -> tuple[dict[str, Any], list[float]]:
    """The settings, and for Llama 3 what each frequency is divided by."""
    rope = dict(config.get("rope_scaling") or config.get("rope_parameters") or {})
    kind = rope.get("rope_type") or rope.get("type") or "default"
    base = float(rope.get("rope_theta") or config.get("rope_theta") or 10_000)
    trained = int(rope.get("original_max_position_embeddings") or shape.max_positions)
    settings: dict[str, Any] = {"rope.freq_base": base, "rope.dimension_count": shape.head_dim}
    if kind in ("default", "dynamic"):  # Dynamic scaling starts only past the model's own context.
        return settings, []
    if kind == "linear" or (kind == "yarn" and all(rope.get(key) in (None, own) for key, own in _PLAIN_YARN.items())):
        scaling = {"type": kind, "factor": float(rope["factor"]), "original_context_length": trained}
        return settings | {f"rope.scaling.{key}": value for key, value in scaling.items()}, []
    if kind != "llama3" or _ARCHITECTURES[shape.model_type] != "llama":
        raise _refusal(f"this model's {kind} RoPE scaling")
    low, high, factors = rope["low_freq_factor"], rope["high_freq_factor"], []
    for pair in range(0, shape.head_dim, 2):
        turns = trained * base ** (-pair / shape.head_dim) / math.tau
        unscaled = min(1.0, max(0.0, (turns - low) / (high - low)))
        factors.append(1 / (unscaled + (1 - unscaled) / rope["factor"]))
    return settings, factors


def _tensors(config: Mapping[str, Any], shape: Architecture) -> frozenset[str]:
    weights = [name for branch in BRANCHES for name in (branch.norm, *branch.linears)]
    biases = list(ATTENTION.readers) if shape.model_type == "qwen2" else []
    if shape.model_type == "qwen3":
        weights += [f"{ATTENTION.module}.q_norm", f"{ATTENTION.module}.k_norm"]
    if shape.model_type == "llama":
        biases += ATTENTION.linears if config.get("attention_bias") else ()
        biases += MLP.linears if config.get("mlp_bias") else ()
    in_block = [*(f"{name}.weight" for name in weights), *(f"{name}.bias" for name in biases)]
    names = {f"{block_name(index)}.{name}" for index in range(shape.blocks) for name in in_block}
    return frozenset(names | {f"{name}.weight" for name in (EMBEDDING, FINAL_NORM, HEAD)})


def _refusal(what: str) -> QuantUIError:
    return QuantUIError(f"QuantUI cannot write {what} as GGUF. Choose another format.")
