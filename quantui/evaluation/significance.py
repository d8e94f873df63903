"""How sure a score on some rows is, and whether two models' scores on the same rows differ by more than chance."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Self

CONFIDENCE, POWER = 0.95, 0.8
_HALVINGS = 50

Interval = tuple[float, float]


def wilson_interval(passed: int, rows: int, confidence: float = CONFIDENCE) -> Interval:
    z = _two_sided(confidence)
    centre, spread = passed + z * z / 2, z * math.sqrt(passed * (rows - passed) / rows + z * z / 4)
    low, high = ((centre + side * spread) / (rows + z * z) for side in (-1, 1))
    return 0.0 if passed == 0 else low, 1.0 if passed == rows else high


@dataclass(frozen=True)
class Paired:
    """A model against a baseline, on the same rows. Only the rows on which they differ tell them apart."""

    rows: int
    gained: int
    """Rows that the model passes and the baseline fails."""
    lost: int

    @classmethod
    def of(cls, passed: Sequence[bool], baseline: Sequence[bool]) -> Self:
        pairs = list(zip(passed, baseline, strict=True))
        return cls(len(pairs), pairs.count((True, False)), pairs.count((False, True)))

    @property
    def difference(self) -> float:
        """The model's score less the baseline's."""
        return (self.gained - self.lost) / self.rows

    @property
    def p_value(self) -> float:
        """Of McNemar's exact test, two-sided."""
        flipped, ways, tail = self.gained + self.lost, 1, 0
        for count in range(min(self.gained, self.lost) + 1):
            tail, ways = tail + ways, ways * (flipped - count) // (count + 1)
        return min(1.0, 2 * tail / 2**flipped)

    @property
    def significant(self) -> bool:
        return self.p_value < 1 - CONFIDENCE

    def interval(self, confidence: float = CONFIDENCE) -> Interval:
        """Tango's score interval for `difference`, corrected for continuity so that it goes with the exact test."""
        z = _two_sided(confidence)
        return self._bound(-1.0, z), self._bound(1.0, z)

    @property
    def rows_needed(self) -> int | None:
        """About how many rows would show a gap like this one four times in five. None if the scores are equal."""
        if not (gap := abs(self.difference)):
            return None
        flipped = (self.gained + self.lost) / self.rows
        spread = _two_sided(CONFIDENCE) * math.sqrt(flipped) + NormalDist().inv_cdf(POWER) * math.sqrt(flipped - gap**2)
        # Connor's formula, with a correction for continuity, since the test is exact.
        rows = math.ceil((spread / gap) ** 2 + 1 / gap)
        step = 10 ** max(0, len(str(rows)) - 2)
        return math.ceil(rows / step) * step

    def _bound(self, outside: float, z: float) -> float:
        inside = self.difference
        for _ in range(_HALVINGS):
            middle = (inside + outside) / 2
            if abs(self.difference - middle) * self.rows - 1 > z * self._deviation(middle):
                outside = middle
            else:
                inside = middle
        return inside

    def _deviation(self, difference: float) -> float:
        """Of `gained - lost`, if that were the true difference."""
        rows, linear = self.rows, (2 * self.rows - self.gained + self.lost) * difference - self.gained - self.lost
        root = math.sqrt(max(0.0, linear**2 + 8 * rows * self.lost * difference * (1 - difference)))
        losing = (root - linear) / (4 * rows)
        return math.sqrt(max(0.0, rows * (2 * losing + difference * (1 - difference))))


def verdict(paired: Paired, model: str, baseline: str) -> str:
    """In plain words."""
    gap, (low, high) = _points(paired.difference), paired.interval()
    flips = f"{paired.lost:,} lost, {paired.gained:,} gained"
    if paired.significant:
        chance = "p < 0.001" if paired.p_value < 0.001 else f"p = {paired.p_value:.3f}"
        way = "better" if paired.difference > 0 else "worse"
        return f"{model} is {way} than {baseline} by {gap} ({flips}; {chance})."
    rows = "1 row is" if paired.rows == 1 else f"{paired.rows:,} rows are"
    too_few = f"{rows} too few to tell {model} from {baseline}"
    if paired.rows_needed is None:
        return f"{too_few}: they score the same ({flips}), and may truly be up to {_points(max(-low, high))} apart."
    return f"{too_few} ({flips}). A gap of {gap} would take about {paired.rows_needed:,} rows to show."


def _points(share: float) -> str:
    return f"{abs(share) * 100:.{1 if abs(share) >= 0.001 else 2}f} points"


def _two_sided(confidence: float) -> float:
    return NormalDist().inv_cdf((1 + confidence) / 2)
