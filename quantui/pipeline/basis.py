"""Folds a change of basis into a branch's weights and into the statistics gathered before it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from quantui.families.streamed import LoadedBranch

TOLERANCE = 1e-3


@dataclass
class Basis:
    """The readers will see `input / input_scales`; the writer, `(rotation @ inner / inner_scales)[inner_order]`."""

    input_scales: Tensor
    inner_scales: Tensor | None = None
    """One for each row of the carrier."""
    inner_order: Tensor | None = None
    head_maps: Tensor | None = None
    """[key heads, head size, head size], invertible."""


def column_owners(branch: LoadedBranch, head_size: int) -> Tensor:
    """For each column of the writer, the carrier's row that feeds it. Grouped queries share rows."""
    rows, columns = len(branch.readers[-1].weight), branch.writer.weight.shape[1]
    owners = torch.arange(rows, device=branch.writer.weight.device)
    return owners if rows == columns else owners.view(-1, head_size).repeat_interleave(columns // rows, 0).flatten()


def fold(branch: LoadedBranch, basis: Basis, owners: Tensor, norm_dtype: torch.dtype, probe: Tensor) -> bool:
    """Change the branch in place. Returns whether it still gives the same output on `probe`."""
    before = branch.writer(branch.mix(branch.norm(probe)))

    # The norm is saved in the source's precision, so the readers take up exactly the scales that survive it.
    stored = (branch.norm.weight / basis.input_scales).to(norm_dtype).float()
    usable = stored.isfinite() & (stored != 0)
    basis.input_scales = torch.where(usable, branch.norm.weight / stored, 1.0)
    branch.norm.weight.copy_(torch.where(usable, stored, branch.norm.weight))
    for reader in branch.readers:
        reader.weight.mul_(basis.input_scales)

    writer = branch.writer.weight
    carried = [tensor.view(len(tensor), -1) for tensor in branch.readers[-1].parameters()]
    if basis.head_maps is not None:
        for tensor in carried:
            tensor.copy_(_map_rows(basis.head_maps, tensor))
        writer.copy_(_map_rows(basis.head_maps.double().inverse().mT.float(), writer.T).T)
    if basis.inner_scales is not None:
        for tensor in carried:
            tensor.div_(basis.inner_scales[:, None])
        writer.mul_(basis.inner_scales[owners])
    if basis.inner_order is not None:
        for tensor in (tensor for reader in branch.readers for tensor in reader.parameters()):
            tensor.copy_(tensor[basis.inner_order])
        writer.copy_(writer[:, basis.inner_order])

    after = branch.writer(branch.mix(branch.norm(probe)))
    return bool((after - before).norm() <= TOLERANCE * before.norm())


def rebase_input_moments(moments: Tensor, basis: Basis) -> None:
    moments.div_(basis.input_scales).div_(basis.input_scales[:, None])


def rebase_inner_moments(moments: Tensor, basis: Basis, owners: Tensor) -> Tensor:
    if basis.head_maps is not None:
        moments = _map_rows(basis.head_maps, _map_rows(basis.head_maps, moments).T)
    if basis.inner_scales is not None:
        moments.div_(basis.inner_scales[owners]).div_(basis.inner_scales[owners, None])
    if basis.inner_order is not None:
        for part in (*moments.split(256), *moments.T.split(256)):
            part.copy_(part[:, basis.inner_order])
    return moments


def _map_rows(head_maps: Tensor, matrix: Tensor) -> Tensor:
    """Multiply each head's rows by its key head's map."""
    key_heads, size, _ = head_maps.shape
    return (head_maps[:, None] @ matrix.reshape(key_heads, -1, size, matrix.shape[1])).flatten(0, 2)
