"""8-bit weights with a scale for each block, each row or the whole matrix."""

from __future__ import annotations

from typing import TYPE_CHECKING

from quantui.formats.base import Encoding, ReadableFormat

if TYPE_CHECKING:
    from quantui.formats.parts import WeightDecoder


class Fp8Format(ReadableFormat):
    name, marks, layouts = "fp8", (".weight_scale", ".weight_scale_inv"), ("e4m3",)
    weight_types = ()

    def decoder(self, encoding: Encoding) -> WeightDecoder:
        block = encoding.settings.get("weight_block_size")
        # Despite its name, `weight_scale_inv` is a factor too.
        return lambda parts: parts.scaled("weight_scale_inv" if "weight_scale_inv" in parts else "weight_scale", block)
