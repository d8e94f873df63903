"""transformers' attention with each key head repeated, for float32 on a GPU.

Given shared key heads in float32, torch's CUDA attention falls back on a kernel that stores every score.
"""

from types import SimpleNamespace
from typing import Any

from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

GPU_ATTENTION = "repeated_keys"


def _attention(module: Any, query: Tensor, key: Tensor, value: Tensor, *arguments: Any, **options: Any) -> Any:
    key, value = (each.repeat_interleave(module.num_key_value_groups, 1) for each in (key, value))
    return AttentionInterface()["sdpa"](SimpleNamespace(is_causal=True), query, key, value, *arguments, **options)


AttentionInterface.register(GPU_ATTENTION, _attention)
AttentionMaskInterface.register(GPU_ATTENTION, AttentionMaskInterface()["sdpa"])
