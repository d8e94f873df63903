"""Reads a `StoredLinear` from its checkpoint. It needs no model of transformers', which takes seconds to import."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator

from torch import Tensor

from quantui.core.errors import QuantUIError
from quantui.core.weights import QuantizedWeight
from quantui.formats.reader import Checkpoint
from quantui.models.sublayers import Fused, StoredLinear
from quantui.models.tensors import require_shape


class NotFiniteError(QuantUIError):
    """The source must be replaced, so no work that was made from it can go on."""


def read_linears(
    checkpoint: Checkpoint, linears: Iterable[StoredLinear], exact: bool = False
) -> Iterator[QuantizedWeight | Tensor]:
    """As [rows, columns], in their stored types. An adapter's merge is rounded to that type, unless `exact`."""
    stack = functools.cache(checkpoint.tensor)
    for stored in linears:
        weight = _read(checkpoint, stored, exact, stack)
        require_shape(stored.module, weight.shape, stored.shape)
        yield weight


def require_sound(checkpoint: Checkpoint, name: str, values: Tensor) -> None:
    if not math.isfinite(values.detach().sum()):
        raise NotFiniteError(f"{name} holds NaN or infinite values. {checkpoint.name} is damaged: download it again.")


def own_rows(stack: Tensor, fused: Fused, transposed: bool = False) -> Tensor:
    """One expert's part of a tensor that holds them all."""
    whole = stack[fused.number]
    return (whole.T if transposed else whole)[fused.rows.start : fused.rows.stop : fused.rows.step]


def _read(
    checkpoint: Checkpoint, stored: StoredLinear, exact: bool, stack: Callable[[str], Tensor]
) -> QuantizedWeight | Tensor:
    if fused := stored.fused:
        return own_rows(stack(fused.tensor), fused, stored.transposed)
    name = f"{stored.module}.weight"
    read = checkpoint.dense if exact and name in checkpoint.source.changes else checkpoint.linear
    weight = read(stored.module)
    return weight.T if stored.transposed and isinstance(weight, Tensor) and not checkpoint.encodes(name) else weight
