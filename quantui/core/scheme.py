"""The description of a quantized grid. Apart from `weights` so that planning and the page need no torch."""

from dataclasses import dataclass

BIT_WIDTHS = (2, 3, 4, 8)
"""The widths that a whole model may be given."""
STORED_WIDTHS = (2, 3, 4, 5, 6, 8)
"""The widths that one linear may have, since a size target needs finer steps."""
GROUP_SIZES = (32, 64, 128)


@dataclass(frozen=True)
class IntScheme:
    """`bits`-wide codes, with a scale (and, unless symmetric, a zero point) per `group_size` adjacent columns."""

    bits: int
    group_size: int
    symmetric: bool = True

    @property
    def max_code(self) -> int:
        return (1 << self.bits) - 1

    @property
    def mid_code(self) -> int:
        """The zero point of a symmetric grid."""
        return 1 << (self.bits - 1)

    def holds(self, other: "IntScheme") -> bool:
        """Whether weights on the other grid lie on this one too, with the same codes."""
        return self.bits == other.bits and other.group_size % self.group_size == 0 and other.symmetric >= self.symmetric

    def __str__(self) -> str:
        return f"{self.bits}-bit {'symmetric' if self.symmetric else 'asymmetric'}, groups of {self.group_size}"
