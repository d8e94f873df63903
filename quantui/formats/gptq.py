"""The GPTQ format, v1 and v2."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from quantui.core.scheme import IntScheme
from quantui.core.weights import QuantizedWeight, pack_codes, unpack_codes
from quantui.formats.encoding import named_numbers, stored_layout
from quantui.formats.module_names import Floats, fused_name, is_expert
from quantui.formats.parts import Parts, half_scales, words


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


def to_config(schemes: Mapping[str, IntScheme], floats: Floats, blocks: str) -> dict[str, Any]:
    """`blocks` is the path of the list of blocks in transformers' model."""
    usual = Counter(schemes.values()).most_common(1)[0][0]
    alone = (module for module in floats.modules if not module.startswith(tuple(floats.prefixes)))
    skipped = [*map(re.escape, floats.prefixes), *(f"{re.escape(module)}$" for module in alone)]
    dynamic: dict[str, dict[str, int]] = {f"-:^{pattern}": {} for pattern in skipped}
    dynamic |= {f"+:{_pattern(module)}": {"bits": own.bits} for module, own in schemes.items() if own != usual}
    config = {
        "quant_method": "gptq",
        "bits": usual.bits,
        "group_size": usual.group_size,
        "sym": usual.symmetric,
        "desc_act": False,
        "lm_head": False,
        # v1, which every loader takes, stores each zero point less one, and so cannot hold 0.
        "checkpoint_format": "gptq" if usual.symmetric else "gptq_v2",
        "block_name_to_quantize": blocks,
    }
    # transformers ignores `dynamic`, and without this list takes every linear in the blocks for a packed one.
    if any(module.startswith(blocks) for module in floats.modules) and not any(map(is_expert, schemes)):
        config["modules_in_block_to_quantize"] = [list(schemes)]
    return config | ({"dynamic": dynamic} if dynamic else {})


def _pattern(module: str) -> str:
    """vLLM matches it against its own name, which is fused and may begin in any way before the block's number."""
    endings = dict.fromkeys(re.sub(r"^.*?(?=\.\d+\.)", "", name) for name in (module, fused_name(module)))
    return f".*({'|'.join(map(re.escape, endings))})$"
