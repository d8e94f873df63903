"""Folds a change of basis into a branch's weights, and into the statistics gathered before it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from quantui.methods.folds import rotate_heads
from quantui.models.layout import ATTENTION
from quantui.models.streamed import LoadedBranch
from quantui.pipeline.statistics import Statistics

TOLERANCE = 1e-3
_PROBE_TOKENS = 64


@dataclass
class Basis:
    """The readers' input is divided by `input_scales`; the carrier's output is divided, or rotated head by head."""

    input_scales: Tensor
    carrier_scales: Tensor | None = None
    rotations: Tensor | None = None
    """[key heads, head size, head size], orthogonal."""


def fold(branch: LoadedBranch, basis: Basis, norm_dtype: torch.dtype, probe: Tensor) -> bool:
    """Change the branch in place. Returns whether it still gives the same output on `probe`."""
    if branch.layout is not ATTENTION:  # Its masks fix the length, but an MLP treats each token alone.
        probe = probe[:, :_PROBE_TOKENS]
    before = branch.writer(branch.mix(branch.norm(probe)))

    # The norm is saved in the source's precision, so the readers take up exactly the scales that survive it.
    norm = branch.norm.weight
    stored = (norm / basis.input_scales).to(norm_dtype).float()
    usable = stored.isfinite() & (stored != 0)
    basis.input_scales = torch.where(usable, norm / stored, 1.0)
    norm.copy_(torch.where(usable, stored, norm))
    for reader in branch.readers:
        reader.weight.mul_(basis.input_scales)

    writer = branch.writer.weight
    carried = [tensor.view(len(tensor), -1) for tensor in branch.readers[-1].parameters()]
    if basis.rotations is not None:
        for tensor in carried:
            tensor.copy_(rotate_heads(basis.rotations, tensor))
        writer.copy_(rotate_heads(basis.rotations, writer.T).T)
    if basis.carrier_scales is not None:
        for tensor in carried:
            tensor.div_(basis.carrier_scales[:, None])
        writer.mul_(basis.carrier_scales[branch.owners])

    return holds(before, branch.writer(branch.mix(branch.norm(probe))))


def holds(before: Tensor, after: Tensor) -> bool:
    # Token by token, or the first token's huge activations would hide an error in all the others.
    sizes = before.norm(dim=-1)
    return bool(((after - before).norm(dim=-1) <= TOLERANCE * sizes.clamp(min=sizes.median())).all())


def rebase(statistics: Statistics, basis: Basis, owners: Tensor) -> None:
    for moments in (statistics.inputs, statistics.drift):
        if moments is not None:
            moments.div_(basis.input_scales).div_(basis.input_scales[:, None])
    if statistics.inner is not None and basis.carrier_scales is not None:
        statistics.inner.div_(basis.carrier_scales[owners]).div_(basis.carrier_scales[owners, None])
