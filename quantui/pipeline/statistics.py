"""Passes of the calibration activations through one branch, and the sums that they leave."""

from dataclasses import dataclass

import torch
from torch import Tensor

from quantui.activations import Activations
from quantui.errors import QuantUIError
from quantui.families.streamed import LoadedBranch
from quantui.methods.hessian import Moments


@dataclass
class Streams:
    """The calibration text at the input of the next branch."""

    original: Activations
    quantized: Activations | None
    """What the branches quantized so far make of the same text, where the method corrects for that."""


@dataclass(frozen=True)
class Emphasis:
    """A factor for each token of each batch, [windows, length, 1], or None where all count alike."""

    readers: tuple[Tensor, ...] | None = None
    writer: tuple[Tensor, ...] | None = None


@dataclass
class Statistics:
    """Hessians are of the quantized stream where there is one, since that is what the result will see."""

    inputs: Tensor
    """The Hessian that all the readers share."""
    drift: Tensor | None
    """The sum of (original input - quantized input) x (quantized input)ᵀ."""
    inner_energy: Tensor
    """The sum of squares of each of the writer's inputs."""
    inner: Tensor | None
    """The writer's Hessian. A quantized stream can give it only once the readers are rounded."""


def observe(branch: LoadedBranch, streams: Streams, emphasis: Emphasis) -> Statistics:
    """Gather the float branch's statistics, and move the original stream past it."""
    weight = branch.writer.weight
    rows, columns = weight.shape
    inputs, energy = Moments(rows, weight.device), weight.new_zeros(columns)
    inner = Moments(columns, weight.device) if streams.quantized is None else None
    drift = None if streams.quantized is None else weight.new_zeros(rows, rows)
    for number, hidden in enumerate(streams.original):
        normed = branch.norm(hidden)
        mixed = branch.mix(normed)
        output = branch.writer(mixed).add_(hidden)
        if not output.sum().isfinite():
            raise QuantUIError(
                f"{branch.name}.{branch.layout.module} overflows even in float32. The source is damaged: "
                "download it again."
            )
        streams.original[number] = output
        seen = normed = _weigh(normed, emphasis.readers, number)
        if drift is not None and streams.quantized is not None:
            seen = _weigh(branch.norm(streams.quantized[number]), emphasis.readers, number)
            drift.addmm_(normed.sub_(seen).T, seen)
        inputs.add(seen)
        mixed = _weigh(mixed, emphasis.writer, number)
        if inner:
            inner.add(mixed)
        else:
            energy += mixed.square_().sum(0)
    hessian = inner.total() if inner else None
    return Statistics(inputs.total(), drift, energy if hessian is None else hessian.diagonal().clone(), hessian)


def observe_writer(
    branch: LoadedBranch, quantized: Activations, targets: Activations, emphasis: Emphasis, inputs: Activations
) -> tuple[Tensor, Tensor]:
    """The writer's Hessian, and the sum of (original output - quantized output) x (input)ᵀ. Fills `inputs`."""
    weight, bias = branch.writer.weight, branch.writer.bias
    hessian, shortfall = Moments(weight.shape[1], weight.device), torch.zeros_like(weight)
    for number, (hidden, target) in enumerate(zip(quantized, targets, strict=True)):
        mixed = branch.mix(branch.norm(hidden))
        inputs.append(mixed)
        wanted = target - hidden if bias is None else target - hidden - bias
        mixed = _weigh(mixed, emphasis.writer, number)
        hessian.add(mixed)
        shortfall.addmm_(_weigh(wanted, emphasis.writer, number).T, mixed)
    # What the writer gives as it stands is taken off through the Hessian, which saves running it on every token.
    total = hessian.total()
    return total, shortfall.addmm_(weight, total, alpha=-1)


def _weigh(batch: Tensor, factors: tuple[Tensor, ...] | None, number: int) -> Tensor:
    return (batch if factors is None else batch * factors[number]).flatten(0, 1)
