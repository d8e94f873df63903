# mypy: disable-error-code="import-untyped,import-not-found,no-untyped-def"
"""GPTQ's column loop as one Triton launch for a whole group, the choice among its grids included."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE_ELEMENTS = 1024


@triton.jit
def _nearest(values, lowest, highest):
    """Beside 1.5 * 2^23 a float has no fraction, so the sum rounds half to even, as torch does."""
    return (tl.minimum(tl.maximum(values, lowest), highest) + 12582912.0) - 12582912.0


@triton.jit(do_not_specialize=["lanes", "grids", "max_code"])
def sweep_columns(
    targets,
    lower,
    pivots,
    scales,
    zeros,
    levels,
    best,
    lanes,
    grids,
    max_code,
    SIZE: tl.constexpr,
    TILE_LANES: tl.constexpr,
    TILE_GRIDS: tl.constexpr,
):
    """Each pair of a lane and a grid stays in registers throughout. `lower` has zeros on its diagonal."""
    pair, column = tl.arange(0, TILE_LANES * TILE_GRIDS)[:, None], tl.arange(0, SIZE)[None, :]
    lane, grid = tl.program_id(0) * TILE_LANES + pair // TILE_GRIDS, pair % TILE_GRIDS
    live = (lane < lanes) & (grid < grids)
    scale = tl.load(scales + grid * lanes + lane, live, 1.0)
    lowest = -tl.load(zeros + grid * lanes + lane, live, 0.0)
    highest = lowest + max_code
    wanted = tl.load(targets + lane * SIZE + column, live, 0.0) / scale
    for turn in range(SIZE):
        current = SIZE - 1 - turn
        target = tl.sum(tl.where(column == current, wanted, 0.0), 1, keep_dims=True)
        wanted -= _nearest(target, lowest, highest) * tl.load(lower + current * SIZE + column)
    # No turn changes its own column or those before it, so each still holds the target that was rounded.
    rounded = _nearest(wanted, lowest, highest)
    errors = wanted - rounded
    losses = tl.sum(errors * errors * tl.load(pivots + column), 1, keep_dims=True) * scale * scale
    # So that exactly one live grid wins, even among losses that are NaN or infinite.
    losses = tl.where(live & (losses < 3e38), losses, 3e38)
    winners = tl.argmin(tl.reshape(losses, (TILE_LANES, TILE_GRIDS)), 1, keep_dims=True)
    won = live & (grid == tl.reshape(tl.broadcast_to(winners, (TILE_LANES, TILE_GRIDS)), (TILE_LANES * TILE_GRIDS, 1)))
    tl.store(levels + lane * SIZE + column, rounded, won)
    tl.store(best + lane, grid, won)


def fused_sweep(
    targets: Tensor, lower: Tensor, pivots: Tensor, scales: Tensor, zeros: Tensor, max_code: int
) -> tuple[Tensor, Tensor]:
    """Each lane's levels [size, lanes] on its best grid, and that grid's number."""
    (size, lanes), grids = targets.shape, len(scales)
    inputs = [tensor.contiguous() for tensor in (targets.T, lower.tril(-1), pivots, scales, zeros)]
    levels, best = targets.new_empty(lanes, size), targets.new_empty(lanes, dtype=torch.int64)
    tile_grids = triton.next_power_of_2(grids)
    tile_lanes = max(1, _TILE_ELEMENTS // (size * tile_grids))
    with torch.cuda.device(targets.device):
        launch = sweep_columns[triton.cdiv(lanes, tile_lanes),]
        # With one warp, no turn needs a barrier.
        launch(*inputs, levels, best, lanes, grids, max_code, size, tile_lanes, tile_grids, num_warps=1)
    return levels.T, best
