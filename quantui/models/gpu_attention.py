"""transformers' attention with each key head repeated, for float32 on a GPU.

Given shared key heads in float32, torch's CUDA attention falls back on a kernel that stores every score.
"""

from types import SimpleNamespace
from typing import Any

from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

_NAME = "repeated_keys"


def repeat_key_heads(model: Any) -> None:
    config = model.config.get_text_config()
    if config._attn_implementation == "sdpa" and model._supports_attention_backend:
        config._attn_implementation = _NAME


def _attention(module: Any, query: Tensor, key: Tensor, value: Tensor, *arguments: Any, **options: Any) -> Any:
    key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
    ungrouped = SimpleNamespace(is_causal=getattr(module, "is_causal", True))
    return AttentionInterface()["sdpa"](ungrouped, query, key, value, *arguments, **options)


AttentionInterface.register(_NAME, _attention)
AttentionMaskInterface.register(_NAME, AttentionMaskInterface()["sdpa"])
