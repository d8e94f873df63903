"""AWQ: scale the input channels that matter, search each group's clipping, then round to nearest."""

from collections.abc import Sequence

import torch
from torch import Tensor

from quantui.core.scheme import IntScheme
from quantui.core.weights import QuantizedWeight
from quantui.hardware.devices import chunk_elements
from quantui.methods.folds import balancing_scales, column_spread
from quantui.methods.grid import Grid, candidate_grids, round_to_nearest

_SEARCH_ROWS = 512


def search_scales(
    weights: Sequence[Tensor], hessian: Tensor, scheme: IntScheme, exponents: int, owners: Tensor
) -> Tensor:
    """The channel scales under which rounding changes the outputs least. No scaling is one of the candidates.

    Columns with the same entry in `owners` must share a scale; there is one scale for each owner.
    """
    stride = max(1, sum(map(len, weights)) // _SEARCH_ROWS)
    sample = torch.cat([weight[::stride] for weight in weights])
    spread = column_spread(weights)
    candidates = [hessian.new_ones(int(owners.max()) + 1)] + [
        balancing_scales(hessian.diagonal(), spread, owners, activation, weight)
        for activation in torch.linspace(0.1, 0.7, exponents).tolist()
        for weight in (0.0, 0.5)
    ]

    def output_error(scales: Tensor) -> float:
        error = round_to_nearest(sample * scales[owners], scheme).dequantize() / scales[owners] - sample
        return float(((error @ hessian) * error).sum().nan_to_num(nan=torch.inf))

    return min(candidates, key=output_error)


def clip_and_round(weight: Tensor, hessian: Tensor, scheme: IntScheme, candidates: int) -> QuantizedWeight:
    """Each group takes the grid that least changes its own part of the output. Every weight rounds to nearest."""
    size, (rows, columns) = scheme.group_size, weight.shape
    codes = torch.empty(columns, rows, dtype=torch.uint8, device=weight.device)
    scales, zeros = weight.new_empty(2, columns // size, rows)
    lanes_at_once = max(1, chunk_elements(weight.device) // (size * candidates))
    for group in range(columns // size):
        span = slice(group * size, (group + 1) * size)
        for first in range(0, rows, lanes_at_once):
            lanes = slice(first, first + lanes_at_once)
            values = weight[lanes, span].T.contiguous()
            grid = _least_harmful_grid(values, hessian[span, span], scheme, candidates)
            codes[span, lanes] = grid.steps(values, scheme) + grid.zeros
            scales[group, lanes], zeros[group, lanes] = grid
    return QuantizedWeight.from_codes(scheme, codes.T, scales.T, zeros.T)


def _least_harmful_grid(values: Tensor, hessian: Tensor, scheme: IntScheme, count: int) -> Grid:
    grids = candidate_grids(values, scheme, count)
    errors = grids.steps(values[:, None], scheme).mul_(grids.scales).sub_(values[:, None]).flatten(1)
    return grids.pick((hessian @ errors).mul_(errors).sum(0).view(count, -1).argmin(0))
