"""A model with wider MLPs that computes the same: the new channels have zeros going in and coming out."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from quantui.core.errors import QuantUIError
from quantui.formats.encoding import encoded_modules, plain_tensors
from quantui.sources.source import Padding, Source

_DENSE_KEYS = ("n_inner", "ffn_dim", "intermediate_size")
_EXPERT_KEY, _SHARED_KEY = "moe_intermediate_size", "shared_expert_intermediate_size"
_IN_MLP = re.compile(r"\.(mlp|block_sparse_moe|feed_forward)\.|\.fc[12]\.")
_NOT_TEXT = re.compile(r"vision|visual|audio|projector|merger")
DOWN_PROJECTIONS = {"down_proj", "w2", "c_proj", "fc2", "dense_4h_to_h"}
_FUSED = "gate_up_proj"
_PROJECTIONS = {"gate_proj", "up_proj", "w1", "w3", "c_fc", "fc1", "dense_h_to_4h", _FUSED, *DOWN_PROJECTIONS}
_TRANSPOSED = ("gpt2",)
# Their experts are interleaved or transposed, or their activation takes statistics over the channels.
_UNPADDABLE = ("gpt_oss", "llama4", "gemma3n", "bitnet")


def text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    return config["text_config"] if isinstance(config.get("text_config"), dict) else config


def mlp_widths(source: Source) -> dict[str, int]:
    """The config's keys that `pad_mlps` can change, with their values."""
    widths = _widths(source.config)
    return {key: widths[key] for _, _, key, _ in _mlp_tensors(source) if key in widths}


def pad_mlps(source: Source, widths: Mapping[str, int]) -> Source:
    """The source as a model with these values for some of its `mlp_widths`."""
    before = _widths(source.config)
    widths = {key: width for key, width in widths.items() if width != before[key]}
    if not widths:
        return source
    tensors, changes = dict(source.tensors), {}
    plain, transposed = plain_tensors(source.tensors), source.config.get("model_type") in _TRANSPOSED
    for name, part, key, repeats in _mlp_tensors(source):
        if key not in widths or (part in DOWN_PROJECTIONS and name.endswith("bias")):
            continue
        info = plain.get(name)
        last = part in DOWN_PROJECTIONS or (info is not None and len(info.shape) == 1)
        flipped = transposed and info is not None and len(info.shape) == 2
        axis, pieces = -1 if last != flipped else -2, 2 if part == _FUSED else 1
        changes[name] = change = Padding(axis, before[key] * repeats, widths[key] * repeats, pieces)
        if info:
            shape = list(info.shape)
            if len(shape) < -axis or shape[axis] != change.before * pieces:
                raise QuantUIError(
                    f"The MLP of {source.name} cannot be padded: {name} does not have the width that {key} gives. "
                    "Leave the tensor-parallel size out, or choose another model."
                )
            shape[axis] = change.after * pieces
            tensors[name] = replace(info, shape=tuple(shape), nbytes=info.nbytes * change.after // change.before)
    text = text_config(source.config)
    config = {**text, **widths} if text is source.config else {**source.config, "text_config": {**text, **widths}}
    return replace(source, config=config, tensors=tensors, base=source, adapter=None, changes=changes, widths=widths)


def _widths(config: Mapping[str, Any]) -> dict[str, int]:
    text = text_config(config)
    if str(config.get("model_type")).startswith(_UNPADDABLE):
        return {}
    defaults = {"n_inner": 4 * text["n_embd"]} if type(text.get("n_embd")) is int else {}
    found = {key: text.get(key) or defaults.get(key) for key in (*_DENSE_KEYS, _EXPERT_KEY, _SHARED_KEY)}
    return {key: width for key, width in found.items() if type(width) is int and width > 0}


def _mlp_tensors(source: Source) -> Iterator[tuple[str, str, str, int]]:
    """Each one's name, the linear that it is of, the key that gives its width, and how many times over."""
    widths, shared = _widths(source.config), text_config(source.config).get("n_shared_experts")
    dense = next((key for key in _DENSE_KEYS if key in widths), "")
    expert = _EXPERT_KEY if _EXPERT_KEY in widths else dense
    for name in (*plain_tensors(source.tensors), *(f"{module}.weight" for module in encoded_modules(source.tensors))):
        part = name.removesuffix(".weight").removesuffix(".bias").rpartition(".")[2]
        if part not in _PROJECTIONS or not _IN_MLP.search(name) or _NOT_TEXT.search(name):
            continue
        if ".shared_expert" not in name:
            yield name, part, expert if ".experts." in name else dense, 1
        elif _SHARED_KEY in widths:
            yield name, part, _SHARED_KEY, 1
        else:
            yield name, part, expert, shared if type(shared) is int and shared > 0 else 1
