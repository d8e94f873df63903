"""8-bit weights with a scale for each block, each row or the whole matrix."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from quantui.formats.parts import Parts, words


class Decoder:
    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._block = settings.get("weight_block_size")

    def __call__(self, parts: Parts) -> Tensor:
        # Despite its name, `weight_scale_inv` is a factor too.
        return scale_blocks(parts, "weight_scale_inv" if "weight_scale_inv" in parts else "weight_scale", self._block)


def scale_blocks(parts: Parts, leaf: str, block: Any) -> Tensor:
    """The float32 weight. Blocks at its edges may be partial."""
    weight, scales = parts.matrix("weight").to(torch.float32, copy=True), parts[leaf].float()
    rows, columns = weight.shape
    if scales.numel() == 1 or scales.shape in ((rows,), (rows, 1)):
        return weight.mul_(scales.view(-1, 1))
    parts.require(isinstance(block, list) and len(block) == 2 and all(type(side) is int and side > 0 for side in block))
    parts.require(scales.shape == (words(rows, 1, block[0]), words(columns, 1, block[1])))
    for band, factors in zip(weight.split(block[0]), scales[:, torch.arange(columns) // block[1]], strict=True):
        band.mul_(factors)
    return weight
