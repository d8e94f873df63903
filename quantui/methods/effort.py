"""How hard each effort level searches."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Effort:
    grids: int
    """Grids tried for each group."""
    exponents: int
    """AWQ: activation exponents tried for the channel scales."""
    correct_drift: bool
    """GPTQ: run the quantized model beside the float one, and aim each linear at the float outputs."""


EFFORTS = {
    "fast": Effort(grids=8, exponents=3, correct_drift=False),
    "balanced": Effort(grids=16, exponents=5, correct_drift=True),
    "best": Effort(grids=32, exponents=13, correct_drift=True),
}
