"""What a search for the smallest size has found. It holds counts alone, and nothing of the task's text."""

import math
from dataclasses import dataclass
from statistics import NormalDist


@dataclass(frozen=True)
class Half:
    """The search rows, or the confirmation rows."""

    rows: int
    original_passed: int

    def __post_init__(self) -> None:
        if not 0 < self.original_passed <= self.rows:
            raise ValueError("the original must pass some of the rows")


@dataclass(frozen=True)
class Tally:
    """One size's answers to one half of the rows, paired with the original's."""

    passed: int
    lost: int
    gained: int
    share: float
    """Its score over the original's. `low` and `high` bound the true share, with `confidence`."""
    low: float
    high: float
    confidence: float
    keeps: bool
    """Whether `share` reaches what was asked for."""

    def __post_init__(self) -> None:
        if not (0 <= self.low <= self.share <= self.high < math.inf and 0 < self.confidence < 1):
            raise ValueError("the share must lie within its interval")


@dataclass(frozen=True)
class TriedSize:
    name: str
    size_bytes: int
    kl: float | None
    search: Tally
    confirmation: Tally | None = None


@dataclass(frozen=True)
class SearchScores:
    keep_score: float
    search: Half
    confirmation: Half
    tried: tuple[TriedSize, ...] = ()
    """In the order of the work."""
    pick: str = ""
    """Empty until a size is confirmed."""
    looks: int = 0
    """How many sizes the confirmation rows have judged, also for another share that was asked for earlier."""

    def __post_init__(self) -> None:
        if not 0 < self.keep_score <= 1:
            raise ValueError("the score to keep is no share")

    @property
    def smallest_first(self) -> list[TriedSize]:
        return sorted(self.tried, key=lambda each: each.size_bytes)

    @property
    def confirmed(self) -> Tally | None:
        return next((each.confirmation for each in self.tried if each.name == self.pick), None)

    @property
    def established(self) -> bool:
        """Whether the pick's whole interval reaches the share."""
        return self.confirmed is not None and self.confirmed.low >= self.keep_score


def rows_to_establish(share: float, confidence: float = 0.95) -> int | None:
    """How many rows both models must pass, with none lost, for the interval to reach `share`. None for all of it."""
    z = NormalDist().inv_cdf((1 + confidence) / 2)
    return math.ceil(z * z * share / (1 - share)) if share < 1 else None
