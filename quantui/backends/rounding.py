"""Plain rounding on the native kernels: from a checkpoint's floats to packed codes in one pass."""

from collections.abc import Sequence

import torch
from torch import Tensor

from quantui.backends.kernels import Kernels
from quantui.backends.library import Rounding
from quantui.backends.packing import ELEMENTS
from quantui.core.scheme import GROUP_SIZES, STORED_WIDTHS, IntScheme
from quantui.core.weights import QuantizedWeight


def native_rounding(kernels: Kernels, matrices: Sequence[tuple[Tensor, IntScheme]]) -> list[QuantizedWeight]:
    """All as one piece of work. A group that holds NaN or infinity gets NaN for its scale."""
    floats = [(each if each.dtype in ELEMENTS else each.float()).cpu().contiguous() for each, _ in matrices]
    results, native = [], []
    for weight, (_, scheme) in zip(floats, matrices, strict=True):
        (rows, columns), bits, size = weight.shape, scheme.bits, scheme.group_size
        if bits not in STORED_WIDTHS or size not in GROUP_SIZES or columns % size:
            raise ValueError(f"A matrix of {columns} columns cannot be {scheme}.")
        packed = torch.empty(rows, columns * bits // 32, dtype=torch.int32)
        scales = torch.empty(rows, columns // size, dtype=torch.float32)
        zeros = None if scheme.symmetric else torch.empty_like(scales, dtype=torch.uint8)
        results.append(QuantizedWeight(scheme, packed, scales, zeros))
        addresses = (None if each is None else each.data_ptr() for each in (weight, packed, scales, zeros))
        native.append(Rounding(*addresses, scales.numel(), ELEMENTS[weight.dtype], bits, size))
    kernels.call("round_to_nearest", (Rounding * len(native))(*native), len(native))
    return results
