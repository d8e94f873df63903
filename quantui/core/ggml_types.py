"""GGUF's weight types. It imports the `gguf` package, and with it numpy, only when one is asked for."""

import functools
from dataclasses import dataclass

from quantui.core.scheme import Scheme

SUPER_BLOCK = 256
ENCODED_TYPES = (
    *("IQ2_XXS", "IQ2_XS", "IQ2_S", "Q2_K", "IQ3_XXS", "IQ3_S", "Q3_K", "IQ4_XS", "IQ4_NL", "Q4_0", "Q4_K"),
    *("Q4_1", "Q5_0", "Q5_K", "Q5_1", "Q6_K", "Q8_0"),
)
"""Those that QuantUI can round to, narrowest first. It reads all that the `gguf` package decodes."""


@dataclass(frozen=True, kw_only=True)
class GgmlScheme(Scheme):
    """Its weights are kept as GGUF's own bytes. A group is a block or, in a K or IQ type, a super-block."""

    weight_type = "ggml"

    name: str
    block_bytes: int

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.block_bytes / self.group_size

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
