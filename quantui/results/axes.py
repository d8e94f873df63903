"""Where sizes and KL lie on a plot, as percentages of its width and height, from the top left."""

import math
from collections.abc import Sequence

from quantui.core.units import format_size

Position = tuple[float, float]
Ticks = list[tuple[float, str]]

_SMALLEST_KL = 1e-4


class SizeAgainstKl:
    """KL has a log scale."""

    def __init__(self, marks: Sequence[tuple[int, float]], scale: int = 1) -> None:
        """`scale` is how many times the usual room there is for ticks."""
        sizes, logs = [size for size, _ in marks], [math.log10(max(kl, _SMALLEST_KL)) for _, kl in marks]
        margin = max(0.12 * (max(sizes) - min(sizes)), 0.04 * max(sizes), 1)
        left, right = max(0, min(sizes) - margin), max(sizes) + margin
        low, high = min(logs) - 0.25, max(logs) + 0.25

        def x(size: float) -> float:
            return 100 * (size - left) / (right - left)

        def y(log: float) -> float:
            return 100 * (high - log) / (high - low)

        kls = [
            digit * 10.0**power for power in range(-4, 3) for digit in ((1, 2, 5) if high - low < 2.2 * scale else (1,))
        ]
        ticks = round_numbers(left, right, 4 * scale)
        if len(set(map(format_size, ticks))) < len(ticks):  # They are closer than a label shows.
            ticks = round_numbers(left, right)
        self.dots: list[Position] = list(zip(map(x, sizes), map(y, logs), strict=True))
        self.x_ticks: Ticks = [(x(size), format_size(size)) for size in ticks]
        self.y_ticks: Ticks = [(y(math.log10(kl)), f"{kl:g}") for kl in kls if low <= math.log10(kl) <= high]


def round_numbers(low: float, high: float, most: int = 4) -> list[float]:
    """Evenly spaced, and about half of `most` at the least."""
    unit = 10.0 ** math.floor(math.log10((high - low) / most))
    step = next(unit * factor for factor in (1, 2, 5, 10) if (high - low) / (unit * factor) < most)
    return [step * count for count in range(math.ceil(low / step), math.floor(high / step) + 1)]
