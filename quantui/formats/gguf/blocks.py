"""GGUF's blocks of 32 weights, from our codes. Each row of a weight is a row of bytes."""

from dataclasses import replace

import gguf
import numpy as np
import torch
from torch import Tensor

from quantui.core.errors import QuantUIError
from quantui.core.weights import QuantizedWeight, pack_codes
from quantui.formats.parts import half_scales
from quantui.sources.gguf_header import LEGACY_BLOCK

_SYMMETRIC = {4: "Q4_0", 5: "Q5_0", 8: "Q8_0"}
INTEGER_KINDS = {"Q4_1", *_SYMMETRIC.values()}
"""What `encode` gives."""


def encode(module: str, weight: QuantizedWeight) -> tuple[str, Tensor]:
    """The narrowest type that holds the weight exactly, and its bytes."""
    if weight.int_scheme.bits == 4 and weight.scheme.symmetric:
        return "Q4_0", _q4_0(half_scales(module, weight), weight.packed)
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


def widened(rows: Tensor, kind: str, wider: str) -> Tensor:
    """The same values in F32 or, from any of `INTEGER_KINDS`, in Q8_0."""
    values = torch.from_numpy(gguf.dequantize(rows.numpy(), gguf.GGMLQuantizationType[kind]))
    if wider == "F32":
        return values
    values = values.unflatten(1, (-1, LEGACY_BLOCK))
    scales = rows.view(torch.float16).unflatten(1, (values.shape[1], -1))[..., :1]
    return _join(scales, (values / scales).nan_to_num().round().to(torch.int8))


def _q4_0(scales: Tensor, packed: Tensor) -> Tensor:
    """The usual case, many times faster for moving sixteen codes at once. Byte i holds codes i and i + 16."""
    words = packed.cpu().contiguous().numpy().view(np.uint64).ravel()
    first, second, low = words[::2].copy(), words[1::2].copy(), np.uint64(0x0F0F_0F0F_0F0F_0F0F)
    four = np.uint64(4)
    even, odd = first & low | (second & low) << four, first >> four & low | second & ~low
    pairs = odd.view(np.uint8).astype(np.uint16) << 8 | even.view(np.uint8)
    blocks = np.empty((scales.numel(), len(first) // scales.numel()), [("scale", "f2"), ("codes", "V16")])
    blocks["scale"], blocks["codes"] = scales.cpu().numpy().reshape(-1, 1), pairs.view("V16").reshape(blocks.shape)
    return torch.from_numpy(blocks.view(np.uint8).reshape(len(packed), -1))


def _nibbles(codes: Tensor) -> Tensor:
    return codes[..., :16] & 15 | codes[..., 16:] << 4


def _join(*fields: Tensor) -> Tensor:
    return torch.cat([field.contiguous().view(torch.uint8) for field in fields], -1).flatten(1)
