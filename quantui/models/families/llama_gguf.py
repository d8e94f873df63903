"""Llama and its kin as llama.cpp must be told of them. Refuses what it would run wrongly."""

import math
from collections.abc import Mapping
from typing import Any

from quantui.core.errors import QuantUIError
from quantui.formats.description import GgufArchitecture, GgufMatrix
from quantui.models.layout import ATTENTION, EMBEDDING, FINAL_NORM, HEAD, MLP, block_name
from quantui.models.spec import ModelSpec
from quantui.sources.gguf_layout import to_gguf_name
from quantui.sources.source import Source

ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
_PLAIN_YARN = {"attention_factor": None, "mscale": None, "beta_fast": 32, "beta_slow": 1, "truncate": True}
# llama.cpp's converter writes these, though llama.cpp reads none of them for these families.
_YARN_LABELS = {"extrapolation_factor": "yarn_ext_factor", "attn_factor": "yarn_attn_factor"}
_YARN_LABELS |= {"beta_fast": "yarn_beta_fast", "beta_slow": "yarn_beta_slow"}


def gguf_architecture(source: Source, spec: ModelSpec) -> GgufArchitecture:
    config = source.config
    if config.get("hidden_act", "silu") not in ("silu", "swish"):
        raise _refusal(f"the {config['hidden_act']} activation")
    if config.get("is_causal") is False:
        raise _refusal("a model whose attention is not causal")
    if spec.model_type == "qwen2" and spec.heads * spec.head_dim != spec.hidden:
        raise _refusal("a Qwen2 model whose heads do not add up to its width")
    if spec.model_type == "qwen3" and config.get("attention_bias"):
        raise _refusal("a Qwen3 model with attention biases")
    try:
        rope, factors = _rope(spec)
        settings = rope | {
            "vocab_size": spec.vocab,
            "block_count": spec.blocks,
            "context_length": _context(config, spec),
            "embedding_length": spec.hidden,
            "feed_forward_length": spec.intermediate,
            "attention.head_count": spec.heads,
            "attention.head_count_kv": spec.kv_heads,
            "attention.key_length": spec.head_dim,
            "attention.value_length": spec.head_dim,
            "attention.layer_norm_rms_epsilon": float(config.get("rms_norm_eps", 1e-6)),
        }
    except (LookupError, TypeError, ValueError, ArithmeticError) as error:
        raise QuantUIError(f"A setting in the config of {source.name} is malformed ({error!r}). Mend it.") from error
    name, tensors = ARCHITECTURES[spec.model_type], _tensors(spec)
    modules = spec.linear_shapes() | dict.fromkeys((EMBEDDING, HEAD)[: 2 - spec.tied], (spec.vocab, spec.hidden))
    vectors = {own: info.shape for own, info in source.tensors.items() if own in tensors and len(info.shape) == 1}
    found = vectors | {f"{module}.weight": shape for module, shape in modules.items()}
    shapes = {str(to_gguf_name(own, name)): tuple(shape) for own, shape in found.items()}
    matrices = [GgufMatrix((module,), shape[1]) for module, shape in modules.items()]
    return GgufArchitecture(name, settings, tensors, factors, sum(map(math.prod, shapes.values())), matrices, shapes)


def _context(config: Mapping[str, Any], spec: ModelSpec) -> int:
    """llama.cpp gives these families no sliding window and no dynamic RoPE, so it agrees only until they start."""
    window = _slides(config, spec) and config.get("sliding_window", 4096)
    return min(int(limit) for limit in (spec.max_positions, spec.steady_positions, window) if limit)


def _slides(config: Mapping[str, Any], spec: ModelSpec) -> bool:
    if spec.model_type == "llama" or not (spec.model_type == "mistral" or config.get("use_sliding_window")):
        return False
    if kinds := config.get("layer_types"):
        return "sliding_attention" in kinds
    return spec.model_type == "mistral" or config.get("max_window_layers", 28) < spec.blocks


def _rope(spec: ModelSpec) -> tuple[dict[str, Any], list[float]]:
    """The settings, and for Llama 3 what each frequency is divided by."""
    rope, kind, base = spec.rope, spec.rope["rope_type"], float(spec.rope["rope_theta"])
    trained = int(rope.get("original_max_position_embeddings") or spec.stated_positions)
    settings: dict[str, Any] = {"rope.freq_base": base, "rope.dimension_count": spec.head_dim}
    if kind in ("default", "dynamic"):
        return settings, []
    if kind == "linear" or (kind == "yarn" and all(rope.get(key) in (None, own) for key, own in _PLAIN_YARN.items())):
        scaling = {"type": kind, "factor": float(rope["factor"] or spec.stated_positions / trained)}
        if kind == "yarn":
            scaling["original_context_length"] = trained
            scaling |= {key: float(rope[own]) for own, key in _YARN_LABELS.items() if rope.get(own) is not None}
        return settings | {f"rope.scaling.{key}": value for key, value in scaling.items()}, []
    if kind != "llama3" or ARCHITECTURES[spec.model_type] != "llama":
        raise _refusal(f"this model's {kind} RoPE scaling")
    low, high, factors = rope["low_freq_factor"], rope["high_freq_factor"], []
    for pair in range(0, spec.head_dim, 2):
        turns = trained * base ** (-pair / spec.head_dim) / math.tau
        unscaled = min(1.0, max(0.0, (turns - low) / (high - low)))
        factors.append(1 / (unscaled + (1 - unscaled) / rope["factor"]))
    return settings, factors


def _tensors(spec: ModelSpec) -> frozenset[str]:
    """Any linear may have a bias, since a source keeps only those that its config declares."""
    linears, norms = [*ATTENTION.linears, *MLP.linears], [ATTENTION.norm, MLP.norm]
    if spec.model_type == "qwen3":
        norms += [f"{ATTENTION.module}.q_norm", f"{ATTENTION.module}.k_norm"]
    in_block = [*(f"{name}.weight" for name in (*norms, *linears)), *(f"{name}.bias" for name in linears)]
    names = {f"{block_name(index)}.{name}" for index in range(spec.blocks) for name in in_block}
    return frozenset(names | {f"{name}.weight" for name in (EMBEDDING, FINAL_NORM, HEAD)})


def _refusal(what: str) -> QuantUIError:
    return QuantUIError(f"QuantUI cannot write {what} as GGUF. Choose another format.")
