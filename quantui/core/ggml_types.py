"""GGUF's weight types. It imports the `gguf` package, and with it numpy, only when one is asked for."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

from quantui.core.scheme import Scheme

BLOCK, SUPER_BLOCK = 32, 256


class Levels(NamedTuple):
    """A type in which a weight is its sub-block's scale times a level, less any minimum."""

    lowest: int
    highest: int
    shares: tuple[float, float]
    """The scales worth trying, as shares of the one that just spans a sub-block."""
    sub_block: int = BLOCK
    scales: tuple[int, int] = (0, 0)
    """The integers that a super-block's unit is multiplied by. With none, each block's scale is a float16."""
    headroom: float = 1.0
    """The share at which the widest sub-block gets the largest integer."""
    has_minimum: bool = False
    uneven: bool = False
    """Whether the levels are IQ4's sixteen."""


class Codebook(NamedTuple):
    """A type in which 8 weights are entries of a codebook, with signs, times their sub-block's scale."""

    multiplier: float
    shares: tuple[float, float]
    """The scale to try first gives the entries at least these shares of a sub-block's peak and root mean square."""
    sub_block: int
    headroom: float
    even_signs: bool
    scales: tuple[int, int] = (0, 15)


# The types that QuantUI rounds to, narrowest first. It reads all that the `gguf` package decodes.
# Shares and headroom gave the least loss on a sample of trained layers.
GRIDS: dict[str, Levels | Codebook] = {
    "IQ2_XXS": Codebook(0.25, (0.8, 1.0), 32, 1.3, even_signs=True),
    "IQ2_XS": Codebook(0.25, (0.85, 1.0), 16, 1.3, even_signs=True),
    "IQ2_S": Codebook(0.25, (0.8, 1.0), 16, 1.3, even_signs=False),
    "Q2_K": Levels(0, 3, (0.6, 1.1), 16, (0, 15), 0.9, has_minimum=True),
    "IQ3_XXS": Codebook(0.5, (0.93, 1.0), 32, 1.15, even_signs=True),
    "IQ3_S": Codebook(2.0, (0.93, 1.0), 32, 1.1, even_signs=False),
    "Q3_K": Levels(-4, 3, (0.7, 1.2), 16, (-32, 31), 1.0),
    "IQ4_XS": Levels(-127, 113, (0.8, 1.25), 32, (-32, 31), 1.1, uneven=True),
    "IQ4_NL": Levels(-127, 113, (0.84, 1.25), uneven=True),
    "Q4_0": Levels(-8, 7, (0.8, 1.15)),
    "Q4_K": Levels(0, 15, (0.9, 1.07), 32, (0, 63), 1.05, has_minimum=True),
    "Q4_1": Levels(0, 15, (0.9, 1.07), has_minimum=True),
    "Q5_0": Levels(-16, 15, (0.9, 1.15)),
    "Q5_K": Levels(0, 31, (0.96, 1.08), 32, (0, 63), 1.08, has_minimum=True),
    "Q5_1": Levels(0, 31, (0.96, 1.08), has_minimum=True),
    "Q6_K": Levels(-32, 31, (0.96, 1.2), 16, (-128, 127), 1.16),
    # Without -128, whose negation some of llama.cpp's kernels would overflow.
    "Q8_0": Levels(-127, 127, (0.99, 1.1)),
}


@dataclass(frozen=True, kw_only=True)
class GgmlScheme(Scheme):
    """Its weights are kept as GGUF's own bytes. A group is a block or, in a K or IQ type, a super-block."""

    weight_type = "ggml"

    name: str
    block_bytes: int

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.block_bytes / self.group_size

    @property
    def runs(self) -> tuple[int, ...]:
        """Any type's sub-blocks and cells, so that all share an order. A finer one gains only 0.3%."""
        return self.group_size, 32, 16, 8

    def nbytes(self, shape: tuple[int, int]) -> int:
        return shape[0] * (shape[1] // self.group_size) * self.block_bytes

    def __str__(self) -> str:
        return self.name


@functools.cache
def ggml_scheme(name: str) -> GgmlScheme:
    import gguf

    size, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    whole_bits = (8 * block_bytes - 1) // size  # What is left over holds the scales.
    return GgmlScheme(whole_bits, size, name=name, block_bytes=block_bytes)
