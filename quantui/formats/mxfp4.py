"""4-bit floats with a power of two for each 32. GGUF has the same type, with the codes in another order."""

from __future__ import annotations

from typing import TYPE_CHECKING

from quantui.core.ggml_types import GgmlScheme, ggml_scheme
from quantui.formats.base import Encoding, ReadableFormat
from quantui.sources.mxfp4_tensors import CODES, EXPONENTS

if TYPE_CHECKING:
    from quantui.core.weights import QuantizedWeight
    from quantui.formats.parts import Parts, WeightDecoder

_NOT_A_NUMBER = 255


class Mxfp4Format(ReadableFormat):
    name, marks, weight_types = "mxfp4", (f".{CODES}",), (GgmlScheme.weight_type,)

    def decoder(self, encoding: Encoding) -> WeightDecoder:
        return _decode


def _decode(parts: Parts) -> QuantizedWeight:
    import torch

    from quantui.core.weights import QuantizedWeight

    pairs, exponents = parts.matrix(CODES, "U8"), parts.matrix(EXPONENTS, "U8")
    parts.require(pairs.shape == (len(exponents), 16 * exponents.shape[1]) and exponents.max() < _NOT_A_NUMBER)
    # A byte holds two neighbours here, and in GGUF two codes that are 16 apart.
    codes = torch.stack([pairs & 15, pairs >> 4], -1).view(*exponents.shape, 2, 16)
    blocks = torch.cat([exponents[..., None], codes[:, :, 0] | codes[:, :, 1] << 4], -1)
    return QuantizedWeight.from_blocks(ggml_scheme("MXFP4"), blocks.flatten(1))
