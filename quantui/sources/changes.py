"""The arithmetic of a source that is a view of another: merging an adapter, and padding."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from quantui.core.errors import QuantUIError
from quantui.core.scheme import IntScheme
from quantui.core.weights import QuantizedWeight, pack_codes
from quantui.sources.adapter import Lora
from quantui.sources.source import Padding

_CHUNK_ELEMENTS = 1 << 22


def merged(name: str, start: Tensor, lora: Lora, read: Callable[[str], Tensor], dtype: torch.dtype) -> Tensor:
    """Summed in float32, some rows at a time, since a table in float32 can outweigh a block."""
    down, up = read(lora.down).float(), read(lora.up).float()
    result = torch.empty(start.shape, dtype=dtype)
    source, target = (start.T, result.T) if lora.transposed else (start, result)
    if source.shape != (len(up), down.shape[1]):
        raise QuantUIError(f"The adapter's {lora.up} does not fit {name}. Check which base model the adapter names.")
    lengths = read(lora.magnitude).float() if lora.magnitude else None
    step = max(1, _CHUNK_ELEMENTS // max(1, down.shape[1]))
    for first in range(0, len(up), step):
        rows = slice(first, first + step)
        chunk = torch.addmm(source[rows].float(), up[rows], down, alpha=lora.scale)
        if lengths is not None:
            chunk *= (lengths[rows] / chunk.norm(dim=1).clamp_min(torch.finfo().tiny))[:, None]
        target[rows] = chunk
        if not target[rows].isfinite().all():
            raise QuantUIError(f"Merging {lora.up} gives NaN or infinite values. Choose another copy of the adapter.")
    return result


def padded(name: str, weight: QuantizedWeight | Tensor, change: Padding) -> QuantizedWeight | Tensor:
    if weight.shape[change.axis] != change.before * change.pieces:
        raise QuantUIError(f"{name} does not have the width that config.json gives. Download the model again.")
    if not isinstance(weight, QuantizedWeight):
        return _padded(weight, change.axis, change.pieces, change.after, 0)
    if not isinstance(weight.scheme, IntScheme):
        return padded(name, weight.dequantize(), change)
    scheme, (axis, pieces, after) = weight.int_scheme, (change.axis, change.pieces, change.after)
    if axis == -1 and after % scheme.group_size:
        return padded(name, weight.dequantize(), change)
    # The codes are kept, so that a quantized source is not rounded again. Loaders want no scale to be 0.
    groups = after // scheme.group_size if axis == -1 else after
    return QuantizedWeight(
        scheme,
        pack_codes(_padded(weight.codes(), axis, pieces, after, scheme.mid_code), scheme.bits),
        _padded(weight.scales, axis, pieces, groups, torch.finfo(torch.float16).tiny),
        None if weight.zeros is None else _padded(weight.zeros, axis, pieces, groups, scheme.mid_code),
    )


def _padded(tensor: Tensor, axis: int, pieces: int, width: int, value: float) -> Tensor:
    """Each of the equal pieces along the axis is padded on its own."""
    split = tensor.unflatten(axis, (pieces, -1))
    return pad(split, (0, 0) * (-axis - 1) + (0, width - split.shape[axis]), value=value).flatten(axis - 1, axis)
