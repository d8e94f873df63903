"""How a GGUF file names a model's tensors and orders their rows, where transformers does otherwise."""

import functools
import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gguf import TensorNameMap
    from torch import Tensor

# `gguf` maps up to ten families' names to each of its own, so the way back needs to be told which to take.
_IN_BLOCK = ["input_layernorm", "post_attention_layernorm", "self_attn.q_norm", "self_attn.k_norm"]
_IN_BLOCK += [f"self_attn.{part}_proj" for part in "qkvo"] + [f"mlp.{part}_proj" for part in ("gate", "up", "down")]
_MODULES = ("model.embed_tokens", "model.norm", "lm_head", *(f"model.layers.0.{name}" for name in _IN_BLOCK))
_BLOCK_NUMBER = re.compile(r"\.\d+\.")


def to_gguf_name(name: str, architecture: str) -> str | None:
    found = _name_map(architecture).get_name(_BLOCK_NUMBER.sub(".0.", name, 1), (".weight", ".bias"))
    return found and _in_block_of(name, found)


def from_gguf_name(name: str, architecture: str) -> str | None:
    stored, _, leaf = _BLOCK_NUMBER.sub(".0.", name, 1).rpartition(".")
    names = _name_map(architecture)
    return next((_in_block_of(name, f"{own}.{leaf}") for own in _MODULES if names.get_name(own) == stored), None)


def _in_block_of(name: str, in_first_block: str) -> str:
    number = _BLOCK_NUMBER.search(name)
    return in_first_block.replace(".0.", number[0], 1) if number else in_first_block


@functools.lru_cache(maxsize=8)
def _name_map(architecture: str) -> "TensorNameMap":
    """For one block. An architecture that `gguf` does not know is taken to have Llama's names."""
    import gguf

    known = {name: member for member, name in gguf.MODEL_ARCH_NAMES.items() if member in gguf.MODEL_TENSORS}
    # Some architectures write into the class's table, which would rename the tensors of every later file.
    own = type("NameMap", (gguf.TensorNameMap,), {"block_mappings_cfg": dict(gguf.TensorNameMap.block_mappings_cfg)})
    return own(known.get(architecture, gguf.MODEL_ARCH.LLAMA), 1)


def is_interleaved(name: str, architecture: str) -> bool:
    """In llama.cpp's `llama`, RoPE turns adjacent rows of a head together, and not its two halves."""
    return architecture == "llama" and name.rpartition(".")[0].endswith((".q_proj", ".k_proj"))


def interleave(rows: "Tensor", head_size: int) -> "Tensor":
    return rows.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).flatten(0, 2)


def deinterleave(rows: "Tensor", head_size: int) -> "Tensor":
    return rows.unflatten(0, (-1, head_size // 2, 2)).transpose(1, 2).flatten(0, 2)
