"""Folds changes of basis into a sublayer's weights, and checks that it still computes the same."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantui.models.basis import change_source, change_target
from quantui.models.loaded import BlockSublayer, LoadedSublayer
from quantui.models.sublayers import Fold

_TOLERANCE, _FLOAT_NOISE = 1e-3, 1e-6


class Change(NamedTuple):
    fold: Fold
    values: Tensor
    """A scale for each of the fold's rows, or an orthogonal matrix for each run of them."""


def apply_folds(sublayer: LoadedSublayer, changes: Sequence[Change], probe: Tensor) -> list[Change] | None:
    """The changes as they were made, or None if the output on `probe` changed."""
    with sublayer.without_experts():
        before = sublayer.forward(probe)
        made = [_apply(sublayer, *change) for change in changes]
        errors = (sublayer.forward(probe) - before).norm(dim=-1)
    # Token by token, or the first token's huge activations would hide an error in all the others.
    added = (before - probe).norm(dim=-1)
    allowed = _TOLERANCE * added.clamp(min=added.median()) + _FLOAT_NOISE * probe.norm(dim=-1)
    return made if (errors <= allowed).all() else None


def _apply(sublayer: LoadedSublayer, fold: Fold, values: Tensor) -> Change:
    source: Any = sublayer.module.get_submodule(fold.source)
    if fold.norm_offset is None:
        for tensor in source.parameters():
            change_source(fold, values, tensor.view(len(tensor), -1))
    else:
        assert isinstance(sublayer, BlockSublayer)
        values = _divide_norm(source, fold.norm_offset, values, sublayer.stored_dtype(f"{fold.source}.weight"))
    for path in fold.targets:
        if isinstance(sublayer, BlockSublayer) and path in sublayer.spec.experts:
            sublayer.expert_scales[path] = values
        else:
            change_target(fold, values, sublayer.weight(path))
    return Change(fold, values)


def _divide_norm(norm: Any, offset: float, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """The norm is saved in the source's precision, so the targets take up exactly the scales that survive it."""
    gain = norm.weight + offset
    stored = (gain / scales - offset).to(dtype).float()
    kept = gain / (stored + offset)
    usable = (kept / scales - 1).abs() < 0.5
    norm.weight.copy_(torch.where(usable, stored, norm.weight))
    scales = torch.where(usable, kept, 1.0)
    if getattr(norm, "bias", None) is not None:
        norm.bias.div_(scales)
    return scales
