"""How long-running work tells a front end where it is."""

from collections.abc import Callable
from dataclasses import dataclass

from quantui.core.search_scores import SearchScores
from quantui.core.units import format_size


@dataclass(frozen=True)
class Progress:
    """`done` of `total` units of one stage. `fraction` and `seconds_left` cover the whole job."""

    stage: str
    done: int
    total: int
    unit: str
    fraction: float
    seconds_left: float | None
    block_errors: tuple[float, ...] = ()
    """For each block so far, the error that quantizing added to its output, as a share of what the block adds."""
    memory_bytes: int | None = None
    """The RAM that the job holds now. A job that has ended keeps the most that it was seen to hold."""
    size: str = ""
    """Which of a job's several sizes the stage is for, or which a search is trying."""
    search: SearchScores | None = None
    """What a search of sizes has found so far."""

    @property
    def title(self) -> str:
        if self.search and self.size:
            return f"Trying {self.size}: {self.stage.lower()}"
        return f"{self.stage} {self.size}".rstrip()

    def steps_done(self) -> str:
        if self.unit == "bytes":
            return f"{format_size(self.done)} of {format_size(self.total)}"
        return f"{self.done:,} of {self.total:,} {self.unit}"


OnProgress = Callable[[Progress], None]
OnStep = Callable[[int, int], None]
"""Called with (done, total) by a single stage, which knows nothing of the job around it."""


def ignore_steps(done: int, total: int) -> None:
    """The `OnStep` of a caller that shows no progress."""
