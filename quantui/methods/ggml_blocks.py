"""Lays out the codes and scales of each GGUF type as its blocks' bytes."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from quantui.backends.ggml_encoder import Rounded
from quantui.core.ggml_types import GgmlScheme
from quantui.core.weights import QuantizedWeight


class _Block(NamedTuple):
    """Each is [blocks, ...]. `d` and `dmin` are the format's names for a block's float16 scale and minimum."""

    codes: Tensor
    scales: Tensor
    minimums: Tensor
    d: Tensor
    dmin: Tensor


def pack_blocks(scheme: GgmlScheme, rounded: Rounded) -> QuantizedWeight:
    """From whole rows, in their stored order."""
    codes = rounded.codes.reshape(-1, scheme.group_size)
    scales, minimums, units = (each.reshape(len(codes), -1) for each in rounded[2:])
    if scales.shape[1] == 1:
        block = _Block(codes, scales, minimums, scales.half(), -minimums.half())
    else:
        block = _Block(codes, scales.short(), minimums.short(), *units.half().split(1, 1))
    fields = (each.byte() if each.dtype == torch.int16 else each for each in _LAYOUTS[scheme.name](block))
    packed = torch.cat([field.contiguous().flatten().view(torch.uint8).view(len(codes), -1) for field in fields], 1)
    return QuantizedWeight.from_blocks(scheme, packed.view(len(rounded.codes), -1))


def _bits(values: Tensor, width: int, stride: int = 1, shift: int = 0) -> Tensor:
    """Bytes of `width` bits from each value, from bit `shift` up. The values that share a byte lie `stride` apart."""
    fields = (values >> shift).byte().bitwise_and_((1 << width) - 1).unflatten(-1, (-1, 8 // width, stride))
    return sum((field << width * place for place, field in enumerate(fields.unbind(-2))), torch.tensor(0).byte())


def _six_bit_pairs(block: _Block) -> Tensor:
    """The first four scales and minimums have a byte each, whose top bits belong to the last four."""
    first, last = torch.stack([block.scales, block.minimums], 1).chunk(2, -1)
    return torch.cat([(first | last >> 4 << 6).flatten(1), last[:, 0] & 15 | last[:, 1] << 4], 1)


def _entries(block: _Block, width: int) -> Tensor:
    codes = block.codes[:, ::width]
    return codes.where(codes >= 0, ~codes)


def _signs(block: _Block) -> Tensor:
    return _bits(block.codes, 1, shift=15).flatten(1)


def _signs_and_scales(block: _Block) -> Tensor:
    """A word for each sub-block. A cell's eighth sign is left out, since it makes the count of negatives even."""
    signs = (_signs(block).int() & 127).unflatten(1, (-1, 4)) << torch.arange(0, 28, 7, dtype=torch.int32)
    return signs.sum(-1, dtype=torch.int32) | block.scales.int() << 28


def _iq2_xxs(block: _Block) -> list[Tensor]:
    return [block.d, torch.stack([_entries(block, 8).byte().view(torch.int32), _signs_and_scales(block)], -1)]


def _iq2_xs(block: _Block) -> list[Tensor]:
    cells = _entries(block, 8) | _signs(block).short() << 9
    return [block.d, cells.contiguous().view(torch.uint8), _bits(block.scales, 4)]


def _q3_k(block: _Block) -> list[Tensor]:
    codes, scales = block.codes, block.scales + 32
    return [_bits(codes, 1, 32, 2), _bits(codes, 2, 32), _bits(scales, 4, 8), _bits(scales, 2, 4, 4), block.d]


_LAYOUTS: dict[str, Callable[[_Block], list[Tensor]]] = {
    "Q4_0": lambda b: [b.d, _bits(b.codes, 4, 16)],
    "Q4_1": lambda b: [b.d, b.dmin, _bits(b.codes, 4, 16)],
    "Q5_0": lambda b: [b.d, _bits(b.codes, 1, shift=4), _bits(b.codes, 4, 16)],
    "Q5_1": lambda b: [b.d, b.dmin, _bits(b.codes, 1, shift=4), _bits(b.codes, 4, 16)],
    "Q8_0": lambda b: [b.d, b.codes - 127],
    "Q2_K": lambda b: [b.scales | b.minimums << 4, _bits(b.codes, 2, 32), b.d, b.dmin],
    "Q3_K": _q3_k,
    "Q4_K": lambda b: [b.d, b.dmin, _six_bit_pairs(b), _bits(b.codes, 4, 32)],
    "Q5_K": lambda b: [b.d, b.dmin, _six_bit_pairs(b), _bits(b.codes, 1, 32, 4), _bits(b.codes, 4, 32)],
    "Q6_K": lambda b: [_bits(b.codes, 4, 64), _bits(b.codes, 2, 32, 4), b.scales, b.d],
    "IQ4_NL": lambda b: [b.d, _bits(b.codes, 4, 16)],
    "IQ4_XS": lambda b: [b.d, _bits(b.scales + 32, 2, shift=4), _bits(b.scales + 32, 4), _bits(b.codes, 4, 16)],
    "IQ3_XXS": lambda b: [b.d, _entries(b, 4), _signs_and_scales(b)],
    "IQ3_S": lambda b: [b.d, _entries(b, 4), _bits(_entries(b, 4), 1, shift=8), _signs(b), _bits(b.scales, 4)],
    "IQ2_XXS": _iq2_xxs,
    "IQ2_XS": _iq2_xs,
    "IQ2_S": lambda b: [b.d, _entries(b, 8), _signs(b), _bits(_entries(b, 8), 2, shift=8), _bits(b.scales, 4)],
}
