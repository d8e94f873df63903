"""Turns the steps of a job's stages into one overall fraction and a time left."""

import itertools
import time
from collections.abc import Callable, Mapping

import psutil

from quantui.core.progress import OnProgress, OnStep, Progress

PREPARING, DOWNLOADING, CHECKING = "Preparing", "Downloading", "Checking the source"
MEASURING, ALLOCATING = "Measuring sensitivity", "Choosing widths"
QUANTIZING, SAVING, SCORING = "Quantizing", "Saving", "Scoring"


class Tracker:
    def __init__(self, expected_seconds: Mapping[str, float], on_progress: OnProgress | None) -> None:
        """Stages that are not in `expected_seconds`, such as a download, add nothing to the fraction."""
        self._expected = dict(expected_seconds)
        self._on_progress = on_progress
        self._finished = dict.fromkeys(expected_seconds, 0.0)
        self._spent = dict.fromkeys(expected_seconds, 0.0)
        self._inherited = dict.fromkeys(expected_seconds, 0.0)
        self._process = psutil.Process()
        self.block_errors: tuple[float, ...] = ()

    def inherit(self, stage: str, share: float = 1.0) -> None:
        """Count work that an earlier attempt did, which says nothing of the pace."""
        if stage in self._expected:
            self._finished[stage] = self._inherited[stage] = share * self._expected[stage]

    def steps(self, stage: str, unit: str) -> OnStep:
        """Call this as the stage starts."""
        started = time.monotonic()

        def on_step(done: int, total: int) -> None:
            elapsed, share = time.monotonic() - started, done / total if total else 1.0
            if stage in self._expected:
                self._finished[stage], self._spent[stage] = share * self._expected[stage], elapsed
            whole, finished = sum(self._expected.values()), sum(self._finished.values())
            # The measured pace replaces the expected one as the work goes on.
            prior = 0.02 * whole
            timed = finished - sum(self._inherited.values())
            left = (whole - finished) * (sum(self._spent.values()) + prior) / (timed + prior)
            if stage == DOWNLOADING and share:
                left += elapsed * (1 - share) / share
            if self._on_progress:
                memory = self._process.memory_info().rss
                self._on_progress(Progress(stage, done, total, unit, finished / whole, left, self.block_errors, memory))

        return on_step

    def counter(self, stage: str, unit: str, total: int) -> Callable[[], None]:
        """Starts a stage of `total` equal steps, and returns the function to call after each."""
        on_step, done = self.steps(stage, unit), itertools.count(1)
        on_step(0, total)
        return lambda: on_step(next(done), total)
