"""The arithmetic of a `Fold`. A change of basis is a scale for each of its rows, or a rotation for each run of them."""

import torch
from torch import Tensor

from quantui.models.sublayers import Fold


def source_rows(fold: Fold, device: torch.device) -> Tensor:
    starts = fold.first + fold.stride * torch.arange(fold.runs, device=device)
    return (starts[:, None] + torch.arange(fold.size, device=device)).flatten()


def column_owners(fold: Fold, device: torch.device) -> Tensor:
    """For each column of the targets, which of the source's rows feeds it. Grouped queries share rows."""
    rows = torch.arange(fold.runs * fold.size, device=device)
    return rows.view(fold.runs, fold.size).repeat_interleave(fold.repeats, 0).flatten()


def change_source(fold: Fold, change: Tensor, matrix: Tensor) -> None:
    """Divide or rotate the rows of `matrix`, in place."""
    rows = source_rows(fold, matrix.device)
    if change.ndim == 1:
        matrix.div_(change.new_ones(len(matrix)).index_put_((rows,), change)[:, None])
    else:
        matrix.index_copy_(0, rows, _rotated(change, matrix[rows]))


def change_target(fold: Fold, change: Tensor, matrix: Tensor) -> None:
    """Multiply or rotate the columns of `matrix`, in place."""
    if change.ndim == 1:
        matrix.mul_(change[column_owners(fold, matrix.device)])
    else:
        matrix.copy_(_rotated(change, matrix.T).T)


def _rotated(rotations: Tensor, matrix: Tensor) -> Tensor:
    count, size, _ = rotations.shape
    return (rotations[:, None] @ matrix.reshape(count, -1, size, matrix.shape[1])).flatten(0, 2)
