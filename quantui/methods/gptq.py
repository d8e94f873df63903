"""GPTQ: round a column at a time, and let the columns still to come make up for each error.

With the Hessian factored as L D Lᵀ, the output error is the sum of D[j] * (error @ L)[j]², and term j
involves only columns j and later. So columns are rounded from last to first, and no inverse is needed.
"""

import functools
import logging
from collections.abc import Callable

import torch
from torch import Tensor

from quantui.backends.in_torch import torch_kernels
from quantui.backends.sweep import native_sweep
from quantui.core.scheme import IntScheme
from quantui.core.weights import QuantizedWeight
from quantui.hardware.devices import describe_failure
from quantui.methods.grid import Grid, candidate_grids
from quantui.methods.hessian import Factor

logger = logging.getLogger(__name__)

SWEEP_LANES = 1 << 15
_PANEL = 16
_TRIAL_LANES = 32

Kernel = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, int], tuple[Tensor, Tensor]]


def gptq(weight: Tensor, factor: Factor, scheme: IntScheme, candidates: int) -> QuantizedWeight:
    """Each group is rounded on `candidates` grids, feedback included, and keeps the one that truly errs least."""
    size, (rows, columns) = scheme.group_size, weight.shape
    # Holds a column's weights until it is rounded, and its error afterwards.
    work = weight.T.contiguous()[factor.order]
    codes = torch.empty(columns, rows, dtype=torch.uint8, device=weight.device)
    scales, zeros = weight.new_empty(2, columns // size, rows)
    kernel = _kernel(weight.device, size, candidates)
    # The fused loop keeps its grids in registers, so it takes every row at once.
    at_once = rows if kernel and weight.device.type != "cpu" else max(1, SWEEP_LANES // candidates)
    groups = (factor.order[::size] // size).tolist()
    for start in reversed(range(0, columns, size)):
        span, done = slice(start, start + size), slice(start + size, None)
        lower = factor.lower[span, span]
        carried = factor.lower[done, span].T @ work[done]
        wanted = work[span] + torch.linalg.solve_triangular(lower.T, carried, upper=True, unitriangular=True)
        group = groups[start // size]
        for first in range(0, rows, at_once):
            lanes = slice(first, first + at_once)
            steps, grid = _round_group(wanted[:, lanes], lower, factor.pivots[span], scheme, candidates, kernel)
            work[span, lanes] -= steps * grid.scales
            codes[span, lanes] = (steps + grid.zeros).to(torch.uint8)
            scales[group, lanes], zeros[group, lanes] = grid
    return QuantizedWeight.from_codes(scheme, codes[factor.order.argsort()].T, scales.T, zeros.T)


def _kernel(device: torch.device, size: int, count: int) -> Kernel | None:
    if device.type != "cpu":
        return fused_kernel(device, size, count)
    kernels = torch_kernels(device)
    return functools.partial(native_sweep, kernels) if kernels else None


@functools.cache
def fused_kernel(device: torch.device, size: int, count: int) -> Kernel | None:
    """The Triton loop, if on this GPU it rounds a trial group as `sweep` does."""
    scheme, generator = IntScheme(4, size), torch.Generator().manual_seed(0)
    wanted, lower = (torch.randn(size, width, generator=generator).to(device) for width in (_TRIAL_LANES, size))
    lower = (lower / size**0.5).tril(-1) + torch.eye(size, device=device)
    problem, grids = (lower.T @ wanted, lower, lower.square().sum(0)), candidate_grids(wanted, scheme, count)
    expected = sweep(*problem, grids, scheme)[0]
    try:
        from quantui.backends.cuda.sweep import fused_sweep

        # Sums in another order can tip a value that lies on a tie, and the rest of its lane with it.
        if (fused_sweep(*problem, *grids, scheme.max_code)[0] == expected).all(0).float().mean() < 0.9:
            raise ArithmeticError("Its Triton kernel failed the self-test.")
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton, its C compiler and the driver each fail in their own way.
        logger.warning("GPTQ's column loop will run in plain torch, which is slow. %s", describe_failure(error))
        return None
    return fused_sweep


def _round_group(
    wanted: Tensor, lower: Tensor, pivots: Tensor, scheme: IntScheme, count: int, kernel: Kernel | None
) -> tuple[Tensor, Grid]:
    grids = candidate_grids(wanted, scheme, count)
    targets = lower.T @ wanted
    if kernel:
        steps, best = kernel(targets, lower, pivots, *grids, scheme.max_code)
    else:
        steps, best = sweep(targets, lower, pivots, grids, scheme)
    return steps, grids.pick(best)


def sweep(targets: Tensor, lower: Tensor, pivots: Tensor, grids: Grid, scheme: IntScheme) -> tuple[Tensor, Tensor]:
    """The column loop for any device, and the other two's reference. Gives each lane's steps and best grid."""
    (size, lanes), count = targets.shape, len(grids.scales)
    targets = (targets[:, None] / grids.scales).flatten(1)
    steps = torch.empty_like(targets)
    zeros = grids.zeros.flatten()
    limits = (-scheme.mid_code, scheme.mid_code - 1) if scheme.symmetric else (-zeros, scheme.max_code - zeros)
    for first in reversed(range(0, size, _PANEL)):
        end = first + _PANEL
        targets[first:end].addmm_(lower[end:, first:end].T, steps[end:], alpha=-1)
        for column in reversed(range(first, end)):
            target = targets[column].addmv_(steps[column + 1 : end].T, lower[column + 1 : end, column], alpha=-1)
            torch.round(target, out=steps[column]).clamp_(*limits)
    losses = (pivots @ targets.sub_(steps).square_()).view(count, lanes) * grids.scales.square()
    best = losses.argmin(0)
    return steps[:, best * lanes + torch.arange(lanes, device=best.device)], best
