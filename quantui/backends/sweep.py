"""GPTQ's column loop on the native kernels. In torch, its many small operations take a fifth of a quick job."""

import torch
from torch import Tensor

from quantui.backends.kernels import Kernels
from quantui.backends.library import Sweep
from quantui.core.scheme import GROUP_SIZES


def native_sweep(
    kernels: Kernels, targets: Tensor, lower: Tensor, pivots: Tensor, scales: Tensor, zeros: Tensor, max_code: int
) -> tuple[Tensor, Tensor]:
    """Each lane's levels [size, lanes] on its best grid, and that grid's number."""
    (size, lanes), grids = targets.shape, len(scales)
    inputs = [tensor.float().contiguous() for tensor in (targets, lower, pivots, scales, zeros)]
    shapes = [(size, lanes), (size, size), (size,), (grids, lanes), (grids, lanes)]
    if size not in GROUP_SIZES or not grids or [tensor.shape for tensor in inputs] != shapes:
        raise ValueError(f"These shapes do not make a sweep: {[list(tensor.shape) for tensor in inputs]}.")
    levels, best = torch.empty(lanes, size, dtype=torch.float32), torch.empty(lanes, dtype=torch.int64)
    addresses = (tensor.data_ptr() for tensor in (*inputs, levels, best))
    kernels.call("sweep", Sweep(*addresses, size, lanes, grids, max_code))
    return levels.T, best
