"""Passes of the calibration activations through one branch, and the sums that they leave."""

from dataclasses import dataclass

import torch
from torch import Tensor

from quantui.activations import Activations
from quantui.errors import QuantUIError
from quantui.families.layout import MLP
from quantui.families.streamed import LoadedBranch
from quantui.methods.hessian import Moments

_ENERGY_STRIDE = 16


@dataclass(frozen=True)
class Emphasis:
    """A factor for each token of each batch, [windows, length, 1]."""

    readers: tuple[Tensor, ...]
    writer: tuple[Tensor, ...]


@dataclass
class Statistics:
    inputs: Tensor
    """The Hessian that all the readers share."""
    drift: Tensor | None = None
    """The sum of (original input - quantized input) x (quantized input)ᵀ."""
    inner_energy: Tensor | None = None
    """The sum of squares of each of the writer's inputs."""
    inner: Tensor | None = None
    """The writer's Hessian. A quantized stream can give it only once the readers are rounded."""


def observe_original(branch: LoadedBranch, stream: Activations) -> Statistics:
    """Both Hessians of the float branch. Moves the stream past it."""
    weight = branch.writer.weight
    inputs, inner = (Moments(width, weight.device) for width in weight.shape)
    for number, hidden in enumerate(stream):
        normed = branch.norm(hidden)
        mixed = branch.mix(normed)
        stream[number] = finish_branch(branch, hidden, mixed)
        inputs.add(normed)
        inner.add(mixed)
    return Statistics(inputs.total(), inner=inner.total())


def observe_readers(
    branch: LoadedBranch, quantized: Activations, original: Activations | None, emphasis: Emphasis
) -> Statistics:
    """What the readers will see, behind the branches quantized so far. Moves `original` past the float branch."""
    weight = branch.writer.weight
    rows, columns = weight.shape
    inputs, energy = Moments(rows, weight.device), weight.new_zeros(columns)
    drift = None if original is None else weight.new_zeros(rows, rows)
    for number, hidden in enumerate(quantized):
        normed = branch.norm(hidden)
        seen = _weigh(normed, emphasis.readers, number)
        inputs.add(seen)
        if original is not None and drift is not None:
            hidden = original[number]
            normed = branch.norm(hidden)
            mixed = branch.mix(normed)
            original[number] = finish_branch(branch, hidden, mixed)
            drift.addmm_(_weigh(normed, emphasis.readers, number).sub_(seen).T, seen)
        elif branch.layout is MLP and number % _ENERGY_STRIDE == 0:
            mixed = branch.mix(normed)  # Only its channel scales need the float branch, and a sample serves them.
        else:
            continue
        energy += _weigh(mixed, emphasis.writer, number).square_().sum(0)
    return Statistics(inputs.total(), drift, energy)


def observe_writer(
    branch: LoadedBranch, quantized: Activations, targets: Activations | None, emphasis: Emphasis, inputs: Activations
) -> tuple[Tensor, Tensor | None]:
    """The writer's Hessian, and the sum of (target - quantized output) x (input)ᵀ. Fills `inputs`."""
    weight, bias = branch.writer.weight, branch.writer.bias
    hessian, shortfall = Moments(weight.shape[1], weight.device), None if targets is None else torch.zeros_like(weight)
    for number, hidden in enumerate(quantized):
        mixed = branch.mix(branch.norm(hidden))
        inputs.append(mixed)
        mixed = _weigh(mixed, emphasis.writer, number)
        hessian.add(mixed)
        if targets is not None and shortfall is not None:
            wanted = targets[number] - hidden if bias is None else targets[number] - hidden - bias
            shortfall.addmm_(_weigh(wanted, emphasis.writer, number).T, mixed)
    # What the writer gives as it stands is taken off through the Hessian, which saves running it on every token.
    total = hessian.total()
    return total, None if shortfall is None else shortfall.addmm_(weight, total, alpha=-1)


def finish_branch(branch: LoadedBranch, hidden: Tensor, mixed: Tensor) -> Tensor:
    """The residual stream after the branch, from its writer's input."""
    output = branch.writer(mixed).add_(hidden)
    if not output.sum().isfinite():
        raise QuantUIError(
            f"{branch.name}.{branch.layout.module} overflows even in float32. The source is damaged: download it again."
        )
    return output


def _weigh(batch: Tensor, factors: tuple[Tensor, ...], number: int) -> Tensor:
    return (batch * factors[number]).flatten(0, 1)
