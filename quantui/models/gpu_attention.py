"""transformers' attention with each key head repeated, for float32 on a GPU.

Given shared key heads in float32, torch's CUDA attention falls back on a kernel that stores every score.
"""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from torch import Tensor

_NAME = "repeated_keys"


def repeat_key_heads(model: Any) -> None:
    from transformers import AttentionInterface, AttentionMaskInterface  # They bring in all of its modelling code.

    config = model.config.get_text_config()
    if config._attn_implementation == "sdpa" and model._supports_attention_backend:
        AttentionInterface.register(_NAME, functools.partial(_attention, AttentionInterface()["sdpa"]))
        AttentionMaskInterface.register(_NAME, AttentionMaskInterface()["sdpa"])
        config._attn_implementation = _NAME


def _attention(
    sdpa: Callable[..., Any], module: Any, query: Tensor, key: Tensor, value: Tensor, *arguments: Any, **options: Any
) -> Any:
    key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
    ungrouped = SimpleNamespace(is_causal=getattr(module, "is_causal", True))
    return sdpa(ungrouped, query, key, value, *arguments, **options)
