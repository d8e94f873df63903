"""Passes of the calibration activations through one branch, and the sums that they leave over a whole team."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from quantui.calibration.activations import Activations, Piece
from quantui.core.errors import QuantUIError
from quantui.core.process_group import SINGLE_PROCESS, ProcessGroup
from quantui.hardware.devices import fast_products
from quantui.methods.hessian import Moments
from quantui.models.layout import MLP
from quantui.models.streamed import LoadedBranch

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


def observe_original(branch: LoadedBranch, stream: Activations, team: ProcessGroup = SINGLE_PROCESS) -> Statistics:
    """Both Hessians of the float branch. Moves the stream past it."""
    weight = branch.writer.weight
    inputs, inner = stream.store.retry_on_oom(lambda: [Moments(width, weight.device) for width in weight.shape])

    def observe(piece: Piece) -> None:
        hidden = stream[piece]
        normed = branch.norm(hidden)
        mixed = branch.mix(normed)
        stream[piece] = finish_branch(branch, hidden, mixed)
        inputs.add(normed)
        inner.add(mixed)

    _run_pass(branch, stream, observe)
    team.sum(*inputs.panels(), *inner.panels())
    return Statistics(inputs.total(), inner=inner.total())


def observe_readers(
    branch: LoadedBranch,
    quantized: Activations,
    original: Activations | None,
    emphasis: Emphasis,
    team: ProcessGroup = SINGLE_PROCESS,
) -> Statistics:
    """What the readers will see, behind the branches quantized so far. Moves `original` past the float branch."""
    weight, retry_on_oom = branch.writer.weight, quantized.store.retry_on_oom
    rows, columns = weight.shape
    inputs, energy = retry_on_oom(lambda: (Moments(rows, weight.device), weight.new_zeros(columns)))
    drift = None if original is None else retry_on_oom(lambda: weight.new_zeros(rows, rows))

    def observe(piece: Piece) -> None:
        normed = branch.norm(quantized[piece])
        seen = _weigh(normed, emphasis.readers, piece)
        if original is not None and drift is not None:
            hidden = original[piece]
            normed = branch.norm(hidden)
            mixed = branch.mix(normed)
            squares = _weigh(mixed, emphasis.writer, piece).square_().sum(0)
            lost = _weigh(normed, emphasis.readers, piece).sub_(seen)
            original[piece] = finish_branch(branch, hidden, mixed)
            drift.addmm_(lost.T, seen)
            energy.add_(squares)
        elif branch.layout is MLP and (team.rank + team.size * piece.number) % _ENERGY_STRIDE == 0:
            # Only its channel scales need the float branch, and a sample serves them.
            energy.add_(_weigh(branch.mix(normed), emphasis.writer, piece).square_().sum(0))
        inputs.add(seen)

    _run_pass(branch, quantized, observe)
    team.sum(*inputs.panels(), energy, *([] if drift is None else [drift]))
    return Statistics(inputs.total(), drift, energy)


def observe_writer(
    branch: LoadedBranch,
    quantized: Activations,
    targets: Activations | None,
    emphasis: Emphasis,
    inputs: Activations | None,
    team: ProcessGroup = SINGLE_PROCESS,
) -> tuple[Tensor, Tensor | None]:
    """The writer's Hessian, and the sum of (the output wanted of its weight) x (input)ᵀ. Fills any `inputs`."""
    weight, bias, retry_on_oom = branch.writer.weight, branch.writer.bias, quantized.store.retry_on_oom
    hessian = retry_on_oom(lambda: Moments(weight.shape[1], weight.device))
    aims = None if targets is None else retry_on_oom(lambda: torch.zeros_like(weight))

    def observe(piece: Piece) -> None:
        hidden = quantized[piece]
        mixed = branch.mix(branch.norm(hidden))
        if inputs is not None:
            inputs.append(mixed)
        mixed = _weigh(mixed, emphasis.writer, piece)
        if targets is not None and aims is not None:
            wanted = targets[piece] - hidden if bias is None else targets[piece] - hidden - bias
            aims.addmm_(_weigh(wanted, emphasis.writer, piece).T, mixed)
        hessian.add(mixed)

    _run_pass(branch, quantized, observe)
    team.sum(*hessian.panels(), *([] if aims is None else [aims]))
    return hessian.total(), aims


def advance(branch: LoadedBranch, stream: Activations, inputs: Activations | None) -> None:
    """Move the stream past the branch. `inputs` are the writer's, if they were kept."""

    def step(piece: Piece) -> None:
        hidden = stream[piece]
        mixed = branch.mix(branch.norm(hidden)) if inputs is None else inputs[piece]
        stream[piece] = finish_branch(branch, hidden, mixed)

    _run_pass(branch, stream, step)


def finish_branch(branch: LoadedBranch, hidden: Tensor, mixed: Tensor) -> Tensor:
    """The residual stream after the branch, from its writer's input."""
    output = branch.writer(mixed).add_(hidden)
    if not output.sum().isfinite():
        raise QuantUIError(
            f"{branch.name}.{branch.layout.module} overflows even in float32. The source is damaged: download it again."
        )
    return output


def _run_pass(branch: LoadedBranch, stream: Activations, work: Callable[[Piece], None]) -> None:
    """`work` is tried again if the GPU runs out, so it must add to its sums only after its last allocation."""
    with fast_products():
        stream.visit(work, cut_windows=branch.layout is MLP)


def _weigh(batch: Tensor, factors: tuple[Tensor, ...], piece: Piece) -> Tensor:
    return (batch * piece.of(factors[piece.number])).flatten(0, 1)
