"""The matrices of a model that is streamed in whole blocks, as estimates need them."""

from collections.abc import Sequence
from typing import NamedTuple

from quantui.models.layout import ATTENTION
from quantui.models.spec import ModelSpec
from quantui.models.structure import Stored

Matrix = tuple[int, int]
"""The rows of all the linears that share an input, and that input's width."""


class BlockSize(NamedTuple):
    stages: list[Matrix]
    expert: list[Matrix]
    experts: int
    experts_per_token: int

    @property
    def weights(self) -> int:
        """Without its experts."""
        return sum(rows * columns for rows, columns in self.stages)

    @property
    def expert_weights(self) -> int:
        """Of one expert."""
        return sum(rows * columns for rows, columns in self.expert)


def block_sizes(architecture: ModelSpec) -> list[BlockSize]:
    size = _surveyed if architecture.structure else _described
    return [size(architecture, index) for index in range(architecture.blocks)]


def _surveyed(architecture: ModelSpec, index: int) -> BlockSize:
    def joined(linears: Sequence[Stored]) -> Matrix:
        return sum(stored.shape[0] for stored in linears), linears[0].shape[1]

    structure = architecture.structure
    assert structure is not None
    experts = structure.block_experts(index)
    expert = [joined(experts[0][:-1]), experts[0][-1].shape] if experts else []
    stages = list(map(joined, structure.block_linears(index)))
    return BlockSize(stages, expert, len(experts), structure.experts_per_token)


def _described(architecture: ModelSpec, index: int) -> BlockSize:
    def gated(width: int) -> list[Matrix]:
        return [(2 * width, hidden), (hidden, width)] if width else []

    shapes, hidden, experts = architecture.block_shapes(), architecture.hidden, architecture.experts
    attention = [(sum(shapes[name][0] for name in ATTENTION.readers), hidden), shapes[ATTENTION.writer]]
    if experts is None or index not in experts.blocks:
        return BlockSize(attention + gated(architecture.intermediate), [], 0, 0)
    return BlockSize(attention + gated(experts.shared_width), gated(experts.width), experts.count, experts.per_token)
