"""The compressed-tensors format. We write its `pack-quantized` layout, and also read its 8-bit ones."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from quantui.core.errors import QuantUIError
from quantui.core.scheme import GROUP_SIZES, STORED_WIDTHS, IntScheme
from quantui.core.weights import QuantizedWeight, pack_codes, unpack_codes
from quantui.formats.fp8 import scale_blocks
from quantui.formats.module_names import Floats
from quantui.formats.parts import Parts, narrowest_exact, words
from quantui.sources.patterns import matches


class Decoder:
    def __init__(self, settings: Mapping[str, Any]) -> None:
        try:
            self._targets = {
                target: dict(group.get("weights") or {})
                for group in (settings.get("config_groups") or {}).values()
                for target in group.get("targets", ())
            }
            self._patterns = [name for name in sorted(self._targets) if name.startswith("re:")]
        except (AttributeError, TypeError, ValueError) as error:
            raise QuantUIError(f"The config_groups in config.json are malformed ({error}). Mend them.") from error

    def __call__(self, parts: Parts) -> QuantizedWeight | Tensor:
        own = self._settings_of(parts.module)
        bits, size = own.get("num_bits"), own.get("group_size") or -1
        if own.get("type") == "float" and bits == 8 and size == -1:
            return scale_blocks(parts, "weight_scale", own.get("block_structure"))
        if own.get("type", "int") != "int" or type(bits) is not int or not 0 < bits <= 8 or type(size) is not int:
            raise QuantUIError(
                f"{parts.module} has a scheme that cannot be read. QuantUI reads compressed-tensors weights that are "
                "integers of up to 8 bits, or FP8. Quantize the float original instead."
            )
        packed = parts.matrix("weight_packed", torch.int32) if "weight_packed" in parts else _pack(parts, bits)
        scales = parts["weight_scale"].float()
        scales = scales.view(1, 1).expand(len(packed), 1) if scales.numel() == 1 else scales
        parts.require(scales.ndim == 2)
        zeros = None if own.get("symmetric", True) else _zeros(parts, bits, scales)
        rows, groups = scales.shape
        if "weight_g_idx" in parts:
            return parts.weight(bits, packed, scales, zeros, parts["weight_g_idx"].long().flatten())
        if bits in STORED_WIDTHS and size in GROUP_SIZES and packed.shape == (rows, groups * size * bits // 32):
            return QuantizedWeight(IntScheme(bits, size, zeros is None), packed, scales, zeros)
        shape = parts["weight_shape"].tolist() if "weight_packed" in parts else list(parts["weight"].shape)
        parts.require(isinstance(shape, list) and len(shape) == 2 and words(shape[1], bits) == packed.shape[1])
        return parts.weight(bits, packed, scales, zeros, parts.contiguous_groups(shape[1], groups, [size]))

    def _settings_of(self, module: str) -> dict[str, Any]:
        """A name beats a pattern, which beats the class name."""
        matching = (name for name in self._patterns if matches(name[3:], module, "config.json"))
        return self._targets.get(module) or self._targets.get(next(matching, "Linear"), {})


def _pack(parts: Parts, bits: int) -> Tensor:
    return pack_codes(parts.matrix("weight", torch.int8).view(torch.uint8) + (1 << (bits - 1)), bits)


def _zeros(parts: Parts, bits: int, scales: Tensor) -> Tensor:
    zeros, (rows, groups) = parts["weight_zero_point"], scales.shape
    if zeros.dtype == torch.int8:  # Signed and unpacked.
        parts.require(zeros.numel() == 1 or zeros.shape == scales.shape)
        return zeros.view(torch.uint8).expand(rows, groups) + (1 << (bits - 1))
    parts.require(zeros.dtype == torch.int32 and zeros.shape == (words(rows, bits), groups))
    return unpack_codes(zeros.T, bits, rows).T.contiguous()


def to_tensors(module: str, weight: QuantizedWeight, dtype: torch.dtype) -> dict[str, Tensor]:
    tensors = {
        f"{module}.weight_packed": weight.packed,
        f"{module}.weight_scale": narrowest_exact(weight.scales, dtype),
        f"{module}.weight_shape": torch.tensor(weight.shape),
    }
    if weight.zeros is not None:
        tensors[f"{module}.weight_zero_point"] = pack_codes(weight.zeros.T, weight.scheme.bits).T.contiguous()
    return tensors


def to_config(schemes: Mapping[str, IntScheme], floats: Floats) -> dict[str, Any]:
    distinct = list(dict.fromkeys(schemes.values()))
    groups = {
        f"group_{index}": {
            "targets": ["Linear"] if len(distinct) == 1 else [name for name in schemes if schemes[name] == scheme],
            "weights": {
                "num_bits": scheme.bits,
                "type": "int",
                "symmetric": scheme.symmetric,
                "strategy": "group",
                "group_size": scheme.group_size,
            },
        }
        for index, scheme in enumerate(distinct)
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": ["lm_head", *floats.modules, *(f"re:^{re.escape(prefix)}" for prefix in floats.prefixes)],
    }
