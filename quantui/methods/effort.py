"""How hard each effort level searches."""

from dataclasses import dataclass

from quantui.methods.recipe import Recipe


@dataclass(frozen=True, kw_only=True)
class Effort:
    grids: int
    """Grids tried for each group."""
    exponents: int
    """AWQ: activation exponents tried for the channel scales."""
    correct_drift: bool
    """GPTQ: run the quantized model beside the original, and aim each linear at the original's outputs."""
    sensitivity_tokens: int | None
    """GPTQ: tokens in the backward pass. None takes them all, which also lets each token be weighted."""
    row_passes: int
    """GPTQ: passes over the rows, with feedback between them."""


EFFORTS = {
    "fast": Effort(grids=8, exponents=2, correct_drift=False, sensitivity_tokens=512, row_passes=2),
    "balanced": Effort(grids=16, exponents=4, correct_drift=True, sensitivity_tokens=1024, row_passes=4),
    "best": Effort(grids=32, exponents=13, correct_drift=True, sensitivity_tokens=None, row_passes=16),
}
_ALLOCATION_TOKENS = 4096


def sensitivity_windows(recipe: Recipe, available: int, in_branches: bool = True) -> int:
    """How many of the calibration windows the backward pass takes."""
    tokens = EFFORTS[recipe.effort].sensitivity_tokens if recipe.method == "gptq" and in_branches else 0
    if tokens is None:
        return available
    if recipe.target_size is not None:
        tokens = max(tokens, _ALLOCATION_TOKENS)
    return min(available, -(-tokens // recipe.length))
