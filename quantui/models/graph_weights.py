"""Reads the weights that a graph names, checked against the shapes that it gives them."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from quantui.core.weights import QuantizedWeight, rows_of
from quantui.formats.reader import Checkpoint
from quantui.models.graph import Floats, HeadLinears, Runs, Weight
from quantui.models.stored_linears import own_rows, require_sound
from quantui.models.stored_parts import StoredExpert, StoredParts
from quantui.models.tensors import read_bias, read_linear, read_tensor

Biased = tuple[QuantizedWeight | Tensor, Tensor | None]
ReadLinear = Callable[[Checkpoint, str, Sequence[int]], QuantizedWeight | Tensor]


class GraphWeights:
    def __init__(self, checkpoint: Checkpoint, read: ReadLinear = read_linear) -> None:
        """`read` gives a module's weight in a form that the backend takes."""
        self._checkpoint, self._read = checkpoint, read
        self.stored = StoredParts(checkpoint.source)

    def floats(self, floats: Floats) -> Tensor:
        name = self.stored.name(floats.name)
        values = read_tensor(self._checkpoint, name, floats.shape).float() + floats.offset
        require_sound(self._checkpoint, name, values)
        return values

    def linear(self, weight: Weight) -> Biased:
        module, shape = self.stored.module(weight), weight.stored_shape
        whole = self._read(self._checkpoint, module, shape)
        bias = read_bias(self._checkpoint, module, shape[0]) if weight.biased else None
        if weight.part is None:
            return whole, bias
        rows = _indices(weight.part)
        return whole[rows] if isinstance(whole, Tensor) else whole.take_rows(rows), None if bias is None else bias[rows]

    def head_linears(self, linears: HeadLinears) -> list[QuantizedWeight | Tensor]:
        """Each head's. Groups cannot be transposed, so those that must be are made dense."""
        runs, whole = linears.weight.part, self.linear(linears.weight)[0]
        assert runs
        heads = [slice(head * runs.size, (head + 1) * runs.size) for head in range(runs.repeats)]
        if isinstance(whole, Tensor):
            return [whole[rows].T if linears.transposed else whole[rows] for rows in heads]
        return [rows_of(whole, rows).T.half() if linears.transposed else whole.take_rows(rows) for rows in heads]

    def expert(self, stored: StoredExpert) -> Biased:
        linear, checkpoint = stored.linear, self._checkpoint
        if together := stored.bias:
            bias: Tensor | None = own_rows(checkpoint.tensor(together.tensor), together)
        else:
            bias = read_bias(checkpoint, linear.module, linear.shape[0])
        if linear.fused:
            return own_rows(checkpoint.tensor(linear.fused.tensor), linear.fused, linear.transposed), bias
        return self._read(checkpoint, linear.module, linear.shape), bias


def _indices(runs: Runs) -> Tensor | slice:
    if runs.repeats == 1:
        return slice(runs.first, runs.first + runs.size)
    return (runs.first + runs.stride * torch.arange(runs.repeats)[:, None] + torch.arange(runs.size)).flatten()
