"""The rounding grid of a group of weights: which scales to try, and which a file can hold.

Groups lie along the first axis throughout, as [group_size, lanes]: one lane per group of one row.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from quantui.core.scheme import IntScheme
from quantui.core.weights import QuantizedWeight
from quantui.hardware.devices import chunk_elements

SMALLEST_SCALE, LARGEST_SCALE = 2.0**-14, 65_024.0  # fp16's normal range, at 7 significant bits.

# The narrowest and widest share of a group's range that is worth trying. Fewer levels favour more clipping.
_CLIP_RANGES = {2: (0.45, 1.0), 3: (0.65, 1.05), 4: (0.85, 1.15), 5: (0.93, 1.15), 6: (0.97, 1.17), 8: (0.99, 1.2)}


class Grid(NamedTuple):
    scales: Tensor
    zeros: Tensor

    def steps(self, values: Tensor, scheme: IntScheme) -> Tensor:
        """The nearest `code - zero` of each value."""
        return (values / self.scales).round_().clamp_(-self.zeros, scheme.max_code - self.zeros)

    def pick(self, choice: Tensor) -> "Grid":
        """From [candidates, lanes], the chosen candidate of each lane."""
        return Grid(self.scales.gather(0, choice[None])[0], self.zeros.gather(0, choice[None])[0])


def storable(scales: Tensor) -> Tensor:
    """Scales of 7 significant bits and never zero, so that fp16, bf16 and GGUF all hold them exactly."""
    magnitudes = scales.abs().clamp_(SMALLEST_SCALE, LARGEST_SCALE).view(torch.int32)
    return ((magnitudes + (1 << 16)) & -(1 << 17)).view(torch.float32).copysign(scales)


def candidate_grids(groups: Tensor, scheme: IntScheme, count: int) -> Grid:
    """`count` grids for each lane, as [count, lanes]. A single one spans the whole group."""
    narrowest, widest = _CLIP_RANGES[scheme.bits] if count > 1 else (1.0, 1.0)
    shares = torch.linspace(widest, narrowest, count, device=groups.device)[:, None]
    low, high = groups.amin(0).clamp_(max=0), groups.amax(0).clamp_(min=0)
    if scheme.symmetric:
        # The grid has one level more below zero than above; a signed scale gives it to the largest weight.
        scales = storable(shares * torch.where(high > -low, high, low) / -scheme.mid_code)
        return Grid(scales, torch.full_like(scales, scheme.mid_code))
    scales = storable(shares * (high - low) / scheme.max_code)
    return Grid(scales, (-low * shares / scales).round_().clamp_(0, scheme.max_code))


def round_to_nearest(weight: Tensor, scheme: IntScheme) -> QuantizedWeight:
    pieces = []
    for rows in weight.split(max(1, chunk_elements(weight.device) // weight.shape[1])):
        groups = rows.reshape(-1, scheme.group_size).T
        grid = candidate_grids(groups, scheme, 1)
        codes = (grid.steps(groups, scheme) + grid.zeros).to(torch.uint8).T
        pieces.append([part.reshape(len(rows), -1) for part in (codes, *grid)])
    return QuantizedWeight.from_codes(scheme, *(torch.cat(parts) for parts in zip(*pieces, strict=True)))
