"""One fraction and one time left for a search, whose course is not known beforehand."""

from dataclasses import replace
from statistics import mean

import psutil

from quantui.core.progress import OnProgress, OnStep, Progress
from quantui.core.search_scores import SearchScores
from quantui.pipeline.search_journal import SearchJournal
from quantui.planning.plan import PlannedSearch


class SearchTracker:
    """It reckons that the first pick will be confirmed. If that is not, the fraction waits for the work to catch up."""

    def __init__(self, plan: PlannedSearch, on_progress: OnProgress | None) -> None:
        self._plan, self._on_progress = plan, on_progress
        self._fraction, self._process = 0.0, psutil.Process()
        self.journal: SearchJournal | None = None
        self.scores: SearchScores | None = None
        self.size = ""
        """The one that is being tried."""

    def steps(self, stage: str, unit: str) -> OnStep:
        return lambda done, total: self.show(Progress(stage, done, total, unit, 0.0, None))

    def show(self, progress: Progress) -> None:
        """Also takes the progress of one size's job, with its own time left."""
        left, spent = self._seconds_left(progress.seconds_left), self.journal.seconds if self.journal else 0.0
        self._fraction = max(self._fraction, spent / (spent + left) if spent else 0.0)
        if self._on_progress:
            overall = replace(progress, fraction=self._fraction, seconds_left=left, size=self.size, search=self.scores)
            self._on_progress(replace(overall, memory_bytes=self._process.memory_info().rss))

    def _seconds_left(self, of_job: float | None) -> float:
        if self.scores and self.scores.pick:
            return 0.0
        plan, last = self._plan, self.journal.last if self.journal else None
        made, answered = (len(last.made), sum(map(len, last.marks.values()))) if last else (0, 0)
        sizes = max(plan.usual_quantizations, made + (of_job is not None))
        tried = self.scores.tried if self.scores else ()
        unconfirmed = sum(not each.confirmation.keeps for each in tried if each.confirmation)
        rows = (sizes + 1) * plan.search_rows + (unconfirmed + 2) * plan.confirmation_rows
        quantizing = (sizes - made - (of_job is not None)) * mean(each.seconds for each in plan.sizes) + (of_job or 0)
        return quantizing + max(0, rows - answered) * ((last and last.row_seconds) or plan.row_seconds)
