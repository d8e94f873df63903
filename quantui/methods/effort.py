"""How hard each effort level searches."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Effort:
    grids: int
    """Grids tried for each group."""
    exponents: int
    """AWQ: activation exponents tried for the channel scales."""
    corrects_error: bool
    """GPTQ: run the quantized model beside the original, and aim each linear at the original's outputs."""
    sensitivity_tokens: int | None
    """GPTQ: tokens in the backward pass. None takes them all, which also lets each token be weighted."""
    row_passes: int
    """GPTQ: passes over the rows, with feedback between them."""


EFFORTS = {
    "fast": Effort(grids=8, exponents=2, corrects_error=False, sensitivity_tokens=512, row_passes=2),
    "balanced": Effort(grids=16, exponents=4, corrects_error=True, sensitivity_tokens=1024, row_passes=4),
    "best": Effort(grids=32, exponents=13, corrects_error=True, sensitivity_tokens=None, row_passes=16),
}
