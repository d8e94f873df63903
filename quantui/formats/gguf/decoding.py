"""A GGUF file's blocks as weights: our own integers where they are exactly that, and otherwise as they are stored."""

import torch
from torch import Tensor

from quantui.core.ggml_types import ggml_scheme
from quantui.core.scheme import IntScheme
from quantui.core.weights import QuantizedWeight, pack_codes, unpack_codes
from quantui.formats.parts import Parts
from quantui.sources.gguf_header import LEGACY_BLOCK

_WIDTHS = {"Q4_0": 4, "Q4_1": 4, "Q5_0": 5, "Q8_0": 8}


def decode(parts: Parts) -> QuantizedWeight | Tensor:
    stored, kind = parts["weight"], parts.tensors[f"{parts.module}.weight"].dtype
    if stored.is_floating_point():  # The file has its columns in another order, so it was widened.
        return stored
    return (kind in _WIDTHS and _as_integers(stored, kind)) or QuantizedWeight.from_blocks(ggml_scheme(kind), stored)


def _as_integers(stored: Tensor, kind: str) -> QuantizedWeight | None:
    bits = _WIDTHS[kind]
    # As 16-bit fields: the scale, Q4_1's lowest value, then the codes.
    blocks = stored.contiguous().view(torch.int16).unflatten(1, (-1, 1 + (kind == "Q4_1") + 2 * bits))
    scales, codes, zeros = blocks[..., 0].view(torch.float16).float(), blocks[..., -2 * bits :], None
    if kind == "Q4_1":
        lowest = blocks[..., 1].view(torch.float16).float()
        zeros = (-lowest / scales).nan_to_num().round().clamp(0, 15).to(torch.uint8)
        if not torch.equal(-scales * zeros, lowest):
            return None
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
