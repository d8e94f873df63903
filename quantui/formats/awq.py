"""The AWQ `gemm` format, whose words run across a weight's rows where ours run along them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from quantui.core.scheme import IntScheme
from quantui.core.weights import QuantizedWeight, pack_codes, unpack_codes
from quantui.formats.encoding import named_numbers
from quantui.formats.module_names import Floats
from quantui.formats.parts import Parts, half_scales

_BITS = 4


class Decoder:
    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._group_sizes = named_numbers(settings, "group_size", "q_group_size")

    def __call__(self, parts: Parts) -> QuantizedWeight | Tensor:
        codes, zeros = (parts.matrix(leaf, torch.int32) for leaf in ("qweight", "qzeros"))
        scales = parts.matrix("scales").T
        rows, columns = len(scales), len(codes)
        parts.require(8 * codes.shape[1] == 8 * zeros.shape[1] == rows and columns % 8 == 0)
        # A word holds its rows in the order 0, 2, 4, 6, 1, 3, 5, 7.
        zeros = unpack_codes(zeros, _BITS, rows).unflatten(1, (-1, 2, 4)).mT.flatten(1)
        packed = _transpose_nibbles(codes.clone()).T.contiguous()  # Alone, since torch is quick at a plain transpose.
        packed = packed.view(rows // 8, -1, 2, 4).permute(0, 3, 2, 1).reshape(rows, -1)
        groups = parts.contiguous_groups(columns, scales.shape[1], self._group_sizes)
        return parts.weight(_BITS, packed, scales, zeros.T, groups)


def to_tensors(module: str, weight: QuantizedWeight) -> dict[str, Tensor]:
    rows, columns = weight.shape
    codes = weight.packed.unflatten(0, (-1, 4, 2)).permute(3, 2, 1, 0).clone(memory_format=torch.contiguous_format)
    return {
        f"{module}.qweight": _transpose_nibbles(codes.view(columns, rows // 8)),
        f"{module}.qzeros": pack_codes(weight.zero_points().T.unflatten(1, (-1, 4, 2)).mT.flatten(1), _BITS),
        f"{module}.scales": half_scales(module, weight).T,
    }


def to_config(schemes: Mapping[str, IntScheme], floats: Floats) -> dict[str, Any]:
    return {
        "quant_method": "awq",
        "bits": _BITS,
        "group_size": next(iter(schemes.values())).group_size,
        "zero_point": True,
        "version": "gemm",
        "modules_to_not_convert": [*floats.modules, *floats.prefixes] or None,
    }


def _transpose_nibbles(matrix: Tensor) -> Tensor:
    """In place: in each column, eight words are an 8 x 8 tile of nibbles, whose quarters swap at three scales."""
    for span, mask in ((4, 0x0000FFFF), (2, 0x00FF00FF), (1, 0x0F0F0F0F)):
        upper, lower = matrix.view(-1, 2, span * matrix.shape[1]).unbind(1)
        difference = (upper >> 4 * span).bitwise_xor_(lower).bitwise_and_(mask)
        lower ^= difference
        upper ^= difference.bitwise_left_shift_(4 * span)
    return matrix
