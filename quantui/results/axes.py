"""Where sizes and KL lie on a plot, as percentages of its width and height, from the top left."""

import math
from collections.abc import Sequence

from quantui.core.units import format_size

Position = tuple[float, float]
Ticks = list[tuple[float, str]]

_SMALLEST_KL = 1e-4


class SizeAgainstKl:
    """KL has a log scale."""

    def __init__(self, marks: Sequence[tuple[int, float]]) -> None:
        sizes, logs = [size for size, _ in marks], [math.log10(max(kl, _SMALLEST_KL)) for _, kl in marks]
        margin = max(0.12 * (max(sizes) - min(sizes)), 0.04 * max(sizes), 1)
        left, right = max(0, min(sizes) - margin), max(sizes) + margin
        low, high = min(logs) - 0.25, max(logs) + 0.25

        def x(size: float) -> float:
            return 100 * (size - left) / (right - left)

        def y(log: float) -> float:
            return 100 * (high - log) / (high - low)

        kls = [digit * 10.0**power for power in range(-4, 3) for digit in ((1, 2, 5) if high - low < 2.2 else (1,))]
        self.dots: list[Position] = list(zip(map(x, sizes), map(y, logs), strict=True))
        self.x_ticks: Ticks = [(x(size), format_size(size)) for size in round_numbers(left, right)]
        self.y_ticks: Ticks = [(y(math.log10(kl)), f"{kl:g}") for kl in kls if low <= math.log10(kl) <= high]


def round_numbers(low: float, high: float) -> list[float]:
    """Two to four of them, evenly spaced."""
    unit = 10.0 ** math.floor(math.log10((high - low) / 4))
    step = next(unit * factor for factor in (1, 2, 5, 10) if (high - low) / (unit * factor) < 4)
    return [step * count for count in range(math.ceil(low / step), math.floor(high / step) + 1)]
