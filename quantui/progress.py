"""How long-running work tells a front end where it is."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Progress:
    """`done` of `total` units of one stage. `fraction` and `seconds_left` cover the whole job."""

    stage: str
    done: int
    total: int
    unit: str
    fraction: float
    seconds_left: float | None


OnProgress = Callable[[Progress], None]
OnStep = Callable[[int, int], None]
"""Called with (done, total) by a single stage, which knows nothing of the job around it."""


def ignore_steps(done: int, total: int) -> None:
    """The `OnStep` of a caller that shows no progress."""
