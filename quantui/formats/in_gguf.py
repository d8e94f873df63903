"""A model as llama.cpp must be told of it, from its config and tokenizer files. Refuses what it would run wrongly."""

import math
from collections.abc import Mapping
from typing import Any

from quantui.core.errors import QuantUIError
from quantui.formats.gguf.description import Description
from quantui.formats.gguf.modelfile import modelfile_settings
from quantui.formats.gguf.names import plain_name
from quantui.models.layout import ATTENTION, BRANCHES, EMBEDDING, FINAL_NORM, HEAD, MLP, block_name
from quantui.models.spec import ModelSpec
from quantui.sources.generation_config import read_generation_config
from quantui.sources.lineage import lineage_of
from quantui.sources.source import Source, fetch_side_files

_ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
_PLAIN_YARN = {"attention_factor": None, "mscale": None, "beta_fast": 32, "beta_slow": 1, "truncate": True}
# llama.cpp's converter writes these, though llama.cpp reads none of them for these families.
_YARN_LABELS = {"extrapolation_factor": "yarn_ext_factor", "attn_factor": "yarn_attn_factor"}
_YARN_LABELS |= {"beta_fast": "yarn_beta_fast", "beta_slow": "yarn_beta_slow"}


def describe_for_gguf(source: Source, shape: ModelSpec) -> Description:
    """Downloads the tokenizer, if need be."""
    # Spares other formats the `gguf` package's import.
    from quantui.formats.gguf.general import origin_keys, sampling_keys, sampling_warnings
    from quantui.formats.gguf.text import describe_text

    config = source.config
    if shape.model_type not in _ARCHITECTURES:
        raise _refusal(f"the {shape.model_type} architecture")
    if config.get("hidden_act", "silu") not in ("silu", "swish"):
        raise _refusal(f"the {config['hidden_act']} activation")
    if config.get("is_causal") is False:
        raise _refusal("a model whose attention is not causal")
    if shape.model_type == "qwen2" and shape.heads * shape.head_dim != shape.hidden:
        raise _refusal("a Qwen2 model whose heads do not add up to its width")
    if shape.model_type == "qwen3" and config.get("attention_bias"):
        raise _refusal("a Qwen3 model with attention biases")
    family = _ARCHITECTURES[shape.model_type]
    try:
        rope, factors = _rope(shape)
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
    generation, lineage = read_generation_config(source.folder, config), lineage_of(source)
    text, tensors = describe_text(source, shape.vocab, generation.eos_token_id), _tensors(config, shape)
    parameters = _parameters(source, shape, tensors)
    name = lineage.name.rpartition("/")[2] or plain_name(shape.model_type, parameters)
    keys = origin_keys(source, lineage, name, parameters, text.strips_as_phi3)
    keys |= sampling_keys(source, generation.sampling)
    keys |= {f"{family}.{key}": value for key, value in settings.items()} | text.keys
    for_ollama = modelfile_settings(text.go_template, [*text.stops, *generation.stop_strings], generation.sampling)
    warnings = [*text.warnings, *sampling_warnings(generation)]
    return Description(name, family, shape.head_dim, keys, tensors, factors, for_ollama, warnings)


def _context(config: Mapping[str, Any], shape: ModelSpec) -> int:
    """llama.cpp gives these families no sliding window and no dynamic RoPE, so it agrees only until they start."""
    window = _slides(config, shape) and config.get("sliding_window", 4096)
    return min(int(limit) for limit in (shape.max_positions, shape.steady_positions, window) if limit)


def _slides(config: Mapping[str, Any], shape: ModelSpec) -> bool:
    if shape.model_type == "llama" or not (shape.model_type == "mistral" or config.get("use_sliding_window")):
        return False
    if kinds := config.get("layer_types"):
        return "sliding_attention" in kinds
    return shape.model_type == "mistral" or config.get("max_window_layers", 28) < shape.blocks


def _parameters(source: Source, shape: ModelSpec, tensors: frozenset[str]) -> int:
    vectors = (info.shape for name, info in source.tensors.items() if name in tensors and len(info.shape) == 1)
    tables = [(shape.vocab, shape.hidden)] * (1 if shape.tied else 2)
    return sum(map(math.prod, (*shape.linear_shapes().values(), *tables, *vectors)))


def _rope(shape: ModelSpec) -> tuple[dict[str, Any], list[float]]:
    """The settings, and for Llama 3 what each frequency is divided by."""
    rope, kind, base = shape.rope, shape.rope["rope_type"], float(shape.rope["rope_theta"])
    trained = int(rope.get("original_max_position_embeddings") or shape.stated_positions)
    settings: dict[str, Any] = {"rope.freq_base": base, "rope.dimension_count": shape.head_dim}
    if kind in ("default", "dynamic"):
        return settings, []
    if kind == "linear" or (kind == "yarn" and all(rope.get(key) in (None, own) for key, own in _PLAIN_YARN.items())):
        scaling = {"type": kind, "factor": float(rope["factor"] or shape.stated_positions / trained)}
        if kind == "yarn":
            scaling["original_context_length"] = trained
            scaling |= {key: float(rope[own]) for own, key in _YARN_LABELS.items() if rope.get(own) is not None}
        return settings | {f"rope.scaling.{key}": value for key, value in scaling.items()}, []
    if kind != "llama3" or _ARCHITECTURES[shape.model_type] != "llama":
        raise _refusal(f"this model's {kind} RoPE scaling")
    low, high, factors = rope["low_freq_factor"], rope["high_freq_factor"], []
    for pair in range(0, shape.head_dim, 2):
        turns = trained * base ** (-pair / shape.head_dim) / math.tau
        unscaled = min(1.0, max(0.0, (turns - low) / (high - low)))
        factors.append(1 / (unscaled + (1 - unscaled) / rope["factor"]))
    return settings, factors


def _tensors(config: Mapping[str, Any], shape: ModelSpec) -> frozenset[str]:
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
