"""One window of text, run through each block as it was and as it is quantized, to show where the error arises."""

from collections.abc import Callable

from torch import Tensor

PROBE_TOKENS = 32
"""For a job that has no calibration window to lend."""


class BlockErrors:
    def __init__(self, hidden: Tensor) -> None:
        self.hidden = self._original = self._quantized = hidden
        """The float model's stream at the input of the next block."""

    def before(self, sublayer: Callable[[Tensor], Tensor]) -> None:
        self._original = sublayer(self._original)

    def after(self, sublayer: Callable[[Tensor], Tensor]) -> None:
        self._quantized = sublayer(self._quantized)

    def end_block(self) -> float:
        """The error as a share of what the block adds: a mean over tokens, or the first one's size would hide all."""
        error, added = ((other - self._original).norm(dim=-1) for other in (self._quantized, self.hidden))
        self.hidden = self._quantized = self._original
        return float((error / added.clamp(min=1e-30)).nan_to_num(1.0).clamp(max=1.0).mean())
