"""Tells the kernels which sequences a pass holds, and where each one's memory is.

They read this from a table of tiles, each a run of one sequence's tokens. So one CUDA graph serves any positions and
any slots. A tile is: its first token's position, that token's row in the pass, the number of tokens, the addresses of
the slot's cache and of its state, and how its first token is `Placed`.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from quantui.backends.cuda.pictures import Placed, as_text
from quantui.backends.decoder import MOST_DRAFTED, Step

_FEW_TOKENS = MOST_DRAFTED + 1  # So that guesses are checked by a CUDA graph too.


class Memory(NamedTuple):
    """One slot's, for all of a stage's blocks."""

    cache: Tensor
    """Keys and values."""
    state: Tensor
    """float32, of the convolutions and recurrences."""


class Batch:
    def __init__(
        self, steps: Sequence[Step], slots: Mapping[int, Memory], device: torch.device, placed: Sequence[Placed] = ()
    ) -> None:
        self._placed = placed or as_text(steps)
        self._steps, self._slots, self._device = steps, slots, device
        self._longest = max(len(step.tokens) for step in steps)
        self.tokens = sum(len(step.tokens) for step in steps)
        few = self.tokens <= _FEW_TOKENS and not any(slots[step.slot].state.numel() for step in steps)
        self.decoding = self._longest == 1 or few
        """Whether each token is a tile, so that the launches depend on nothing but the number of tokens."""
        self._tables: dict[int, Tensor] = {}

    def tiles(self, most_tokens: int | None = None) -> Tensor:
        """On the device. With no limit, a tile is a whole step."""
        size = min(most_tokens or self._longest, self._longest)
        if size not in self._tables:
            self._tables[size] = self.table(size).to(self._device)
        return self._tables[size]

    def places(self) -> Tensor:
        """[tokens, 3]."""
        return self.tiles(1)[:, 5:8]

    def table(self, size: int) -> Tensor:
        """On the CPU."""
        tiles, row = [], 0
        for slot, position, tokens, *_ in self._steps:
            addresses = [each.data_ptr() for each in self._slots[slot]]
            for first in range(0, len(tokens), size):
                count = min(size, len(tokens) - first)
                tiles.append((position + first, row + first, count, *addresses, *self._placed[row + first]))
            row += len(tokens)
        return torch.tensor(tiles)


def strided(rows: Tensor | None) -> tuple[Tensor | None, int]:
    """How a kernel takes rows that may be some channels of wider ones: the first, and the distance to the next."""
    if rows is None:
        return None, 0
    rows = rows if rows.stride(1) == 1 else rows.contiguous()
    return rows[0], rows.stride(0)
