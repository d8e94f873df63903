"""The compressed-tensors `pack-quantized` format."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from quantui.errors import QuantUIError
from quantui.scheme import GROUP_SIZES, STORED_WIDTHS, Scheme
from quantui.weights import QuantizedWeight, pack_codes, unpack_codes

_READABLE = (
    "QuantUI reads compressed-tensors checkpoints with integer weights of 2 to 6 or 8 bits in contiguous groups "
    "of 32, 64 or 128. Quantize the float original instead."
)


def to_tensors(module: str, weight: QuantizedWeight, scale_dtype: torch.dtype) -> dict[str, Tensor]:
    tensors = {
        f"{module}.weight_packed": weight.packed,
        f"{module}.weight_scale": weight.scales.to(scale_dtype),
        f"{module}.weight_shape": torch.tensor(weight.shape),
    }
    if weight.zeros is not None:
        tensors[f"{module}.weight_zero_point"] = pack_codes(weight.zeros.T, weight.scheme.bits).T.contiguous()
    return tensors


def from_tensors(module: str, scheme: Scheme, read: Callable[[str], Tensor]) -> QuantizedWeight:
    packed, scales = read(f"{module}.weight_packed"), read(f"{module}.weight_scale").float()
    mismatch = QuantUIError(f"{module} is not stored as its config says ({scheme}). Quantize the original again.")
    if scales.ndim != 2 or packed.dtype != torch.int32:
        raise mismatch
    rows, groups = scales.shape
    if packed.shape != (rows, groups * scheme.group_size * scheme.bits // 32):
        raise mismatch
    if scheme.symmetric:
        return QuantizedWeight(scheme, packed, scales)
    zeros = read(f"{module}.weight_zero_point")
    if zeros.dtype != torch.int32 or zeros.shape != (-(-rows * scheme.bits // 32), groups):
        raise mismatch
    return QuantizedWeight(scheme, packed, scales, unpack_codes(zeros.T, scheme.bits, rows).T.contiguous())


def to_config(schemes: Mapping[str, Scheme]) -> dict[str, Any]:
    """The `quantization_config` of a model in which every linear but the head has a scheme."""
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
        "ignore": ["lm_head"],
    }


def check_config(config: Mapping[str, Any]) -> None:
    kind = config.get("quant_method"), config.get("format")
    if kind != ("compressed-tensors", "pack-quantized") or config.get("transform_config"):
        raise QuantUIError(f"This model is quantized as {kind[0]!r}, in a layout that cannot be read. {_READABLE}")


def scheme_of(module: str, config: Mapping[str, Any]) -> Scheme:
    """The scheme that a `quantization_config` gives a module. A name or pattern beats the class name."""
    targets = {
        target: group.get("weights") or {}
        for group in config.get("config_groups", {}).values()
        for target in group.get("targets", ())
    }
    patterns = (target for target in targets if target.startswith("re:") and re.match(target[3:], module))
    weights = targets.get(module) or targets.get(next(patterns, "Linear"), {})
    if (
        weights.get("num_bits") not in STORED_WIDTHS
        or weights.get("group_size") not in GROUP_SIZES
        or weights.get("type", "int") != "int"
        or weights.get("actorder") in ("group", "dynamic", True)
    ):
        raise QuantUIError(f"{module} has a scheme that cannot be read. {_READABLE}")
    return Scheme(weights["num_bits"], weights["group_size"], weights.get("symmetric", True))
