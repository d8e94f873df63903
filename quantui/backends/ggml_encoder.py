"""Rounds a panel of columns to a GGUF type, with GPTQ's feedback, on the native kernels."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from quantui.backends.in_torch import torch_kernels
from quantui.backends.kernels import Kernels
from quantui.backends.library import GgmlPanel, GgmlType, why_no_encoder
from quantui.core.errors import QuantUIError
from quantui.core.ggml_types import GRIDS, SUPER_BLOCK, Codebook, GgmlScheme, Levels

_LANES, _CANDIDATE_STEP, _MAX_CANDIDATES = 16, 32, 256


class Rounded(NamedTuple):
    """Each is [rows, ...], in the panel's order of columns."""

    values: Tensor
    codes: Tensor
    """For each weight, its level's number or its codebook entry. A negative weight has `~entry`."""
    scales: Tensor
    """For each sub-block, as are `minimums`: integers or, in a type with no super-block, float16 values."""
    minimums: Tensor
    units: Tensor
    """[rows, groups, 2]: what a super-block multiplies those two by."""


def encoder_kernels() -> Kernels:
    if kernels := torch_kernels(torch.device("cpu")):
        return kernels
    raise QuantUIError(why_no_encoder())


def round_panel(
    kernels: Kernels, scheme: GgmlScheme, weights: Tensor, lower: Tensor, pivots: Tensor, effort: int
) -> Rounded:
    """A panel is one super-block, or up to that many columns of blocks. `effort` is as `Effort.grids`."""
    (rows, size), grid, (kind, table) = weights.shape, GRIDS[scheme.name], _native_type(scheme.name)
    if size % scheme.group_size or size > SUPER_BLOCK or (lower.shape, pivots.shape) != ((size, size), (size,)):
        raise ValueError(f"These shapes do not make a panel of {scheme}: {weights.shape, lower.shape, pivots.shape}.")
    weights, lower, pivots = (each.float().cpu().contiguous() for each in (weights, lower, pivots))
    pivots = energies = pivots / pivots.max()
    if isinstance(grid, Codebook):
        squares = table.square().transpose(0, 1).flatten(1)
        energies, candidates = pivots.view(-1, len(squares)) @ squares, 2 + effort // 8
    else:
        tiles = max(1, effort // (8 if grid.has_minimum else 16))
        candidates = min(_MAX_CANDIDATES, _CANDIDATE_STEP * tiles)
    codes = torch.empty_like(weights, dtype=torch.int16)
    scales, minimums = weights.new_zeros(2, rows, size // grid.sub_block)
    result = Rounded(torch.empty_like(weights), codes, scales, minimums, weights.new_zeros(rows, 1, 2))
    addresses = (each.data_ptr() for each in (weights, lower, pivots, energies, *result))
    kernels.call("round_ggml", kind, GgmlPanel(*addresses, rows, size, candidates))
    return result._replace(units=result.units.expand(-1, size // scheme.group_size, -1))


@functools.cache
def _native_type(name: str) -> tuple[GgmlType, Tensor]:
    """With the table that it points into. A codebook's is [entries / 16, width, 16]."""
    import gguf

    grid = GRIDS[name]
    kind = GgmlType(sub_block=grid.sub_block, headroom=grid.headroom)
    kind.lowest_scale, kind.highest_scale = grid.scales
    kind.narrowest, kind.widest = grid.shares
    if isinstance(grid, Levels):
        table = torch.tensor(gguf.quants.IQ4_NL.kvalues if grid.uneven else (), dtype=torch.float32)
        kind.lowest, kind.highest, kind.has_minimum = grid.lowest, grid.highest, grid.has_minimum
    else:
        decoder = getattr(gguf.quants, name)
        decoder.init_grid()
        entries = torch.tensor(decoder.grid[0, 0]) * grid.multiplier
        table = entries.unflatten(0, (-1, _LANES)).mT.contiguous()
        (kind.entries, kind.width), kind.even_signs = entries.shape, grid.even_signs
        kind.narrowest /= float(entries.max())
        kind.widest /= float(entries.square().mean().sqrt())
    kind.table = table.data_ptr() if len(table) else None
    return kind, table
