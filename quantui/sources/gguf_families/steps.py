"""The changes that make a GGUF tensor of one of transformers', each of which can be undone."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

Shape = tuple[int, ...]


class Step:
    def forward(self, tensor: Tensor) -> Tensor:
        raise NotImplementedError

    def backward(self, tensor: Tensor) -> Tensor:
        raise NotImplementedError

    def stored_shape(self, shape: Shape) -> Shape:
        return shape

    def own_shape(self, shape: Shape) -> Shape:
        return shape

    def run(self, width: int) -> int:
        """How many adjacent columns stay together. It works on the bytes of any type whose blocks divide that.

        With 0 it needs float32.
        """
        return 0


@dataclass(frozen=True)
class SwapRows(Step):
    """The rows from `start` on, seen as [any, outer, inner, size], become [any, inner, outer, size]."""

    outer: int
    inner: int
    size: int = 1
    start: int = 0

    def forward(self, tensor: Tensor) -> Tensor:
        import torch

        rest = tensor[self.start :].unflatten(0, (-1, self.outer, self.inner, self.size)).transpose(1, 2).flatten(0, 3)
        return torch.cat([tensor[: self.start], rest]) if self.start else rest

    def backward(self, tensor: Tensor) -> Tensor:
        return SwapRows(self.inner, self.outer, self.size, self.start).forward(tensor)

    def own_shape(self, shape: Shape) -> Shape:
        if min(self.outer, self.inner, self.size) < 1 or (shape[0] - self.start) % (
            self.outer * self.inner * self.size
        ):
            raise ValueError(f"{shape[0]} rows are not whole heads")
        return shape

    def run(self, width: int) -> int:
        return width


def adjacent_pairs(head_size: int) -> SwapRows:
    """For the architectures in which RoPE turns adjacent rows of a head together, and not its two halves."""
    return SwapRows(2, head_size // 2)


@dataclass(frozen=True)
class SwapColumns(Step):
    """The columns, seen as [outer, inner, any], become [inner, outer, any]."""

    outer: int
    inner: int

    def forward(self, tensor: Tensor) -> Tensor:
        if 1 in (self.outer, self.inner):  # Nothing moves, so the bytes of a row need not divide.
            return tensor
        return tensor.unflatten(-1, (self.outer, self.inner, -1)).transpose(-3, -2).flatten(-3)

    def backward(self, tensor: Tensor) -> Tensor:
        return SwapColumns(self.inner, self.outer).forward(tensor)

    def run(self, width: int) -> int:
        return width if 1 in (self.outer, self.inner) else width // (self.outer * self.inner)


@dataclass(frozen=True)
class Reshape(Step):
    """Each shape may have a -1. If both end in it, rows stay whole."""

    own: Shape
    stored: Shape

    def forward(self, tensor: Tensor) -> Tensor:
        return tensor.reshape(self.stored)

    def backward(self, tensor: Tensor) -> Tensor:
        return tensor.reshape(self.own)

    def stored_shape(self, shape: Shape) -> Shape:
        return _filled(self.stored, shape)

    def own_shape(self, shape: Shape) -> Shape:
        return _filled(self.own, shape)

    def run(self, width: int) -> int:
        return width * (self.own[-1] == self.stored[-1] == -1)


def _filled(sides: Shape, like: Shape) -> Shape:
    shape = tuple(math.prod(like) // -math.prod(sides) if side == -1 else side for side in sides)
    if math.prod(shape) != math.prod(like):
        raise ValueError(f"{list(like)} cannot become {list(sides)}")
    return shape


@dataclass(frozen=True)
class Transpose(Step):
    """Of the last two axes."""

    def forward(self, tensor: Tensor) -> Tensor:
        return tensor.mT

    def backward(self, tensor: Tensor) -> Tensor:
        return tensor.mT

    def stored_shape(self, shape: Shape) -> Shape:
        return *shape[:-2], shape[-1], shape[-2]

    def own_shape(self, shape: Shape) -> Shape:
        return self.stored_shape(shape)


@dataclass(frozen=True)
class PlusOne(Step):
    """For a norm that multiplies by `1 + weight`."""

    def forward(self, tensor: Tensor) -> Tensor:
        return tensor + 1

    def backward(self, tensor: Tensor) -> Tensor:
        return tensor - 1


@dataclass(frozen=True)
class NegativeExp(Step):
    """For a rate of decay that transformers keeps as its logarithm."""

    def forward(self, tensor: Tensor) -> Tensor:
        return -tensor.exp()

    def backward(self, tensor: Tensor) -> Tensor:
        return (-tensor).log()
