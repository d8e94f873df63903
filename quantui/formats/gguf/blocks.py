"""GGUF's blocks of 32 weights, to and from our codes. Each row of a weight is a row of bytes."""

from dataclasses import replace

import torch
from torch import Tensor

from quantui.core.errors import QuantUIError
from quantui.core.scheme import IntScheme
from quantui.core.weights import QuantizedWeight, pack_codes, unpack_codes
from quantui.formats.parts import Parts, half_scales
from quantui.sources.gguf_header import LEGACY_BLOCK

_SYMMETRIC = {4: "Q4_0", 5: "Q5_0", 8: "Q8_0"}
_WIDTHS = {kind: bits for bits, kind in _SYMMETRIC.items()} | {"Q4_1": 4}


def encode(module: str, weight: QuantizedWeight) -> tuple[str, Tensor]:
    """The narrowest type that holds the weight exactly, and its bytes."""
    weight = weight.recast(replace(weight.int_scheme, group_size=LEGACY_BLOCK))
    scheme, scales, zeros = weight.scheme, half_scales(module, weight)[..., None], weight.zero_points()[..., None]
    codes = weight.codes().unflatten(1, (-1, LEGACY_BLOCK))
    if not scheme.symmetric and scheme.bits == 4:
        lowest = -scales.float() * zeros
        if torch.equal(lowest.half().float(), lowest):
            return "Q4_1", _join(scales, lowest.half(), _nibbles(codes))
    # With a zero point taken off, codes need one bit more.
    bits = next((bits for bits in _SYMMETRIC if bits >= scheme.bits + (not scheme.symmetric)), None)
    if bits is None:
        raise QuantUIError(
            f"{module} is {scheme}, which no GGUF type holds exactly. Quantize the original with the gguf format."
        )
    codes = codes - zeros + (1 << (bits - 1))
    if bits == 8:
        return "Q8_0", _join(scales, codes ^ 0x80)
    fifth_bits = [pack_codes(codes >> 4, 1)] if bits == 5 else []
    return _SYMMETRIC[bits], _join(scales, *fifth_bits, _nibbles(codes))


def _nibbles(codes: Tensor) -> Tensor:
    return codes[..., :16] & 15 | codes[..., 16:] << 4


def _join(*fields: Tensor) -> Tensor:
    return torch.cat([field.contiguous().view(torch.uint8) for field in fields], -1).flatten(1)


def decode(parts: Parts) -> QuantizedWeight:
    stored = parts["weight"]
    kind = parts.tensors[f"{parts.module}.weight"].dtype
    if kind not in _WIDTHS:
        raise _foreign(parts.module, kind)
    bits = _WIDTHS[kind]
    # As 16-bit fields: the scale, Q4_1's lowest value, then the codes.
    blocks = stored.view(torch.int16).unflatten(1, (-1, 1 + (kind == "Q4_1") + 2 * bits))
    scales, codes, zeros = blocks[..., 0].view(torch.float16).float(), blocks[..., -2 * bits :], None
    if kind == "Q4_1":
        lowest = blocks[..., 1].view(torch.float16).float()
        zeros = (-lowest / scales).nan_to_num().round().clamp(0, 15).to(torch.uint8)
        if not torch.equal(-scales * zeros, lowest):
            raise _foreign(parts.module, "Q4_1 with no whole zero points")
    packed = _stream(codes, bits).flatten(1).view(torch.int32)
    return QuantizedWeight(IntScheme(bits, LEGACY_BLOCK, zeros is None), packed, scales, zeros)


def _stream(codes: Tensor, bits: int) -> Tensor:
    if bits == 8:
        return codes ^ -0x7F80  # The top bit of each byte.
    if bits == 4:
        # A field holds codes j, j + 16, j + 1 and j + 17, from its lowest nibble up. The middle two swap.
        fields = codes.clone(memory_format=torch.contiguous_format)
        crossed = (fields >> 4).bitwise_xor_(fields).bitwise_and_(0xF0)
        fields.bitwise_xor_(crossed).bitwise_xor_(crossed.bitwise_left_shift_(4))
        halves = fields.to(torch.uint8), fields.bitwise_right_shift_(8).to(torch.uint8)
        return torch.cat([half.view(torch.int64) for half in halves], -1)
    fifth_bits = unpack_codes(codes[..., :2].contiguous(), 1, LEGACY_BLOCK)
    nibbles = codes[..., 2:].contiguous().view(torch.uint8)
    return pack_codes(torch.cat([nibbles & 15, nibbles >> 4], -1) | fifth_bits << 4, bits)


def _foreign(module: str, kind: str) -> QuantUIError:
    return QuantUIError(
        f"{module} is stored as {kind}, and QuantUI reads only the GGUF types that it writes. "
        "Run this file in llama.cpp, or quantize the original."
    )
