"""The share of the original's task score that a model keeps, and the rows that are held out to confirm it."""

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import sha256
from statistics import NormalDist

from quantui.core.errors import QuantUIError
from quantui.core.search_scores import Tally
from quantui.evaluation.significance import CONFIDENCE, Paired
from quantui.evaluation.task import Task, TaskRow

MIN_PROMPTS = 20
_HALVINGS = 50


@dataclass(frozen=True)
class Split:
    search: tuple[TaskRow, ...]
    confirmation: tuple[TaskRow, ...]
    repeats: int
    """Rows that were left out, since each is the same as another."""

    @property
    def rows(self) -> tuple[TaskRow, ...]:
        return self.search + self.confirmation

    @property
    def digest(self) -> str:
        return sha256(" ".join(row.digest for row in self.rows).encode()).hexdigest()


def split_task(task: Task, seed: int) -> Split:
    """In halves, whatever the order of the file. Rows that ask the same, but for case and spacing, stay together."""
    distinct, alike = {row.digest: row for row in task.rows}, defaultdict[str, list[TaskRow]](list)
    for _, row in sorted(distinct.items()):
        asked = [" ".join(str(turn.get("content")).casefold().split()) for turn in row.messages]
        alike[sha256(json.dumps([seed, asked, row.picture and row.picture.digest]).encode()).hexdigest()].append(row)
    if len(alike) < MIN_PROMPTS:
        raise QuantUIError(
            f"{task.name} has {len(alike)} different prompt{'s' * (len(alike) > 1)}, and a search needs at least "
            f"{MIN_PROMPTS}, since it keeps half of them to confirm its pick. Add rows: some hundreds are best."
        )
    halves: tuple[list[TaskRow], list[TaskRow]] = [], []
    for _, rows in sorted(alike.items()):
        min(halves, key=len).extend(rows)
    return Split(tuple(halves[0]), tuple(halves[1]), len(task.rows) - len(distinct))


def tally(passed: Sequence[bool], original: Sequence[bool], keep_score: float, look: int = 1) -> Tally:
    """The original must pass some row. `look` counts the sizes that these rows have judged, with this one.

    Each further look halves the chance of error that it is allowed, so that all the lower bounds hold together.
    """
    paired, share = Paired.of(passed, original), sum(passed) / sum(original)
    confidence = 1 - (1 - CONFIDENCE) / 2 ** (look - 1)
    low, high = share_interval(sum(original) - paired.lost, paired.gained, paired.lost, confidence)
    return Tally(sum(passed), paired.lost, paired.gained, share, low, high, confidence, keeps=share >= keep_score)


def share_interval(both: int, gained: int, lost: int, confidence: float = CONFIDENCE) -> tuple[float, float]:
    """Nam and Blackwelder's score interval for a ratio of paired proportions. Rows that both fail say nothing of it."""
    z, inverse = NormalDist().inv_cdf((1 + confidence) / 2), both + gained
    # The upper bound is the lower one of the inverse ratio. For a model that passes nothing, that ratio is infinite.
    under = _lower_bound(both, lost, gained, z, (both + lost) / inverse if inverse else 1e6 * lost)
    return _lower_bound(both, gained, lost, z, inverse / (both + lost)), 1 / under


def _lower_bound(both: int, gained: int, lost: int, z: float, estimate: float) -> float:
    outside, inside, rows = 0.0, estimate, both + gained + lost
    for _ in range(_HALVINGS):
        ratio = (outside + inside) / 2
        linear = (both + lost) * ratio**2 - (both + gained + 2 * lost)
        root = math.sqrt(max(0.0, linear**2 - 4 * (1 - ratio**2) * lost * rows))
        variance = (root - linear) / 2 + rows * (ratio - 1)
        if both + gained - ratio * (both + lost) > z * math.sqrt(max(0.0, variance)):
            outside = ratio
        else:
            inside = ratio
    return outside
