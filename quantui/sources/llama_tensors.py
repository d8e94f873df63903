"""The tensors of the engine's own families as transformers reads them, under the names that it saves them by.

The other families' names are matched by transformers itself, in `models/origins.py`.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from quantui.sources.headers import TensorInfo, assembled, part_of

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
_QKV = r"self_attn\.[qkv]_proj"
_ATTENTION = {r"self_attn\.[qkvo]_proj": ("attention_bias", False)}
# For each family, the linears that can have biases, with the setting that says so and its default.
_BIASES: dict[str, Mapping[str, tuple[str | None, bool]]] = {
    "llama": _ATTENTION | {r"mlp\.(gate|up|down)_proj": ("mlp_bias", False)},
    "mistral": {},
    "mixtral": {},
    "qwen2": {_QKV: (None, True)},
    "qwen2_moe": {_QKV: ("qkv_bias", True)},
    "qwen3": _ATTENTION,
    "qwen3_moe": _ATTENTION,
}
_IN_BODY = re.compile(r"^(model\.){0,2}(?=(embed_tokens|layers|norm)\.)")
_OF_THE_MODEL = re.compile(r"lm_head\.|model\.(embed_tokens|layers|norm)\.")
_FUSED_EXPERTS = re.compile(r"(model\.layers\.\d{1,3}\.(?:mlp|block_sparse_moe)\.experts)\.(gate_up|down)_proj")
MAX_EXPERTS = 1024

Tensors = dict[str, TensorInfo]


def is_llama_like(config: Mapping[str, Any]) -> bool:
    return str(config.get("model_type")) in _BIASES


def usual_names(config: Mapping[str, Any], stored: Tensors) -> Tensors:
    """With the `model.` prefix, each expert on its own, and no rotary buffers, which are worked out anew."""
    mixtral, tensors = config["model_type"] == "mixtral", Tensors()
    for own, whole in stored.items():
        name = _IN_BODY.sub("model.", own).replace("model.lm_head.", "lm_head.")
        if mixtral:
            name = name.replace(".mlp.", ".block_sparse_moe.")
        if ".rotary_emb." not in f".{name}" and (name == own or name not in stored):
            tensors.update(_unfused(name, whole, ("w1", "w3", "w2") if mixtral else None))
    if config.get("tie_word_embeddings") and EMBEDDING not in tensors and HEAD in tensors:
        tensors[EMBEDDING] = tensors.pop(HEAD)
    return tensors


def _unfused(name: str, whole: TensorInfo, parts: tuple[str, ...] | None) -> Iterator[tuple[str, TensorInfo]]:
    fused = _FUSED_EXPERTS.fullmatch(name)
    if not fused or len(whole.shape) != 3 or whole.shape[0] > MAX_EXPERTS:
        yield name, whole
        return
    gate, up, down = parts or ("gate_proj", "up_proj", "down_proj")
    leaves = (down,) if fused[2] == "down" else (gate, up)
    rows, columns = whole.shape[1] // len(leaves), whole.shape[2]
    for number in range(whole.shape[0]):
        for place, leaf in enumerate(leaves):
            yield f"{fused[1]}.{number}.{leaf}.weight", part_of(whole, (number, place * rows, 0), (rows, columns))


def declared_biases(config: Mapping[str, Any], tensors: Tensors) -> tuple[Tensors, list[str]]:
    """The tensors with just the biases that the config declares, zeros where none is stored; and those left out."""
    biases = _BIASES[config["model_type"]].items()
    linears = "|".join(names for names, (key, default) in biases if (config.get(key, default) if key else default))
    declared = re.compile(rf"model\.layers\.\d+\.({linears})\.bias")
    kept, ignored = {}, []
    for name, info in tensors.items():
        if name.endswith(".bias") and _OF_THE_MODEL.match(name) and not declared.fullmatch(name):
            ignored.append(name)
            continue
        kept[name] = info
        bias = f"{name.removesuffix('.weight')}.bias"
        if declared.fullmatch(bias) and bias not in tensors and info.is_float:
            kept[bias] = assembled(info, info.shape[:1], [])
    return kept, ignored
