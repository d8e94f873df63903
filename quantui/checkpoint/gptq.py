"""The GPTQ format, v1 and v2."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from quantui.checkpoint.encoding import named_numbers, stored_layout
from quantui.checkpoint.parts import Parts, half_scales, words
from quantui.scheme import Scheme
from quantui.weights import QuantizedWeight, pack_codes, unpack_codes

# vLLM matches `dynamic` against the names of its own fused modules.
_FUSIONS = (
    (r"\.experts\.\d+\.\w+$", ".experts"),
    (r"\.[qkv]_proj$", ".qkv_proj"),
    (r"\.(gate|up)_proj$", ".gate_up_proj"),
)


class Decoder:
    """The config names the widths and group sizes, and a module's shapes show which it has.

    So the patterns in `dynamic`, which each tool matches in its own way, need never be run.
    """

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._widths = named_numbers(settings, "bits") & set(range(1, 9))
        self._group_sizes = named_numbers(settings, "group_size") or {-1}
        self._zero_offset = int(stored_layout(settings) != "gptq_v2")
        # GPTQModel takes v1's ones from a whole word at once, so a zero point of 0 borrows from the next.
        self._borrows = "gptqmodel:" in str(settings.get("meta")).lower()

    def __call__(self, parts: Parts) -> QuantizedWeight | Tensor:
        codes, zeros = (parts.matrix(leaf, torch.int32) for leaf in ("qweight", "qzeros"))
        scales = parts.matrix("scales").T
        bits = parts.only(bits for bits in self._widths if words(len(scales), bits) == zeros.shape[1])
        offset = self._zero_offset
        if self._borrows and bits in (2, 4, 8):
            zeros, offset = zeros + offset * (0xFFFFFFFF // ((1 << bits) - 1)), 0
        zeros = (unpack_codes(zeros, bits, len(scales)) + offset) & ((1 << bits) - 1)
        if "g_idx" in parts:
            groups = parts["g_idx"].long().flatten()
        else:
            groups = parts.contiguous_groups(len(codes) * 32 // bits, scales.shape[1], self._group_sizes)
        return parts.weight(bits, codes.T.contiguous(), scales, zeros.T, groups)


def to_tensors(module: str, weight: QuantizedWeight) -> dict[str, Tensor]:
    scheme = weight.scheme
    zeros = weight.zero_points() - int(scheme.symmetric)
    return {
        f"{module}.qweight": weight.packed.T,
        f"{module}.qzeros": pack_codes(zeros.T, scheme.bits),
        f"{module}.scales": half_scales(module, weight).T,
        f"{module}.g_idx": torch.arange(weight.shape[1], dtype=torch.int32) // scheme.group_size,
    }


def to_config(schemes: Mapping[str, Scheme], floats: list[str]) -> dict[str, Any]:
    usual = Counter(schemes.values()).most_common(1)[0][0]
    dynamic: dict[str, dict[str, int]] = {f"-:{_pattern(module)}": {} for module in floats}
    dynamic |= {f"+:{_pattern(module)}": {"bits": own.bits} for module, own in schemes.items() if own != usual}
    return {
        "quant_method": "gptq",
        "bits": usual.bits,
        "group_size": usual.group_size,
        "sym": usual.symmetric,
        "desc_act": False,
        "lm_head": False,
        # v1, which every loader takes, stores each zero point less one, and so cannot hold 0.
        "checkpoint_format": "gptq" if usual.symmetric else "gptq_v2",
    } | ({"dynamic": dynamic} if dynamic else {})


def _pattern(module: str) -> str:
    fused = next((re.sub(own, name, module) for own, name in _FUSIONS if re.search(own, module)), module)
    return f"^({'|'.join(map(re.escape, dict.fromkeys((module, fused))))})$"
