"""What a job does as it starts and ends, whether the queue runs it or a terminal."""

import os
import time
from contextlib import suppress
from dataclasses import replace

import psutil

from quantui.core.errors import QuantUIError
from quantui.core.progress import Progress
from quantui.formats.destination import holds_commit
from quantui.jobs.owners import LOCAL_OWNER
from quantui.jobs.results import add_result
from quantui.jobs.store import Job, State, claim, discard_work, find_job, list_jobs, save_job
from quantui.results.record import read_record

POLL_SECONDS = 0.25
_MEMORY_SECONDS = 2
_ABANDONED = "Its process was killed, or the machine went down."
_LOWER_LIMIT = "If memory ran out, go on with a lower memory limit."
_RESERVE_FILE, _RESERVE_BYTES = "reserve", 1 << 15


class ProgressWriter:
    """Keeps a running job's file up to date, with its progress and its process's memory."""

    def __init__(self, job: Job, pid: int) -> None:
        self.progress: Progress | None = None
        self._job, self._pid = job, pid
        self._saved: Progress | None = None
        self._saved_at, self._peak = 0.0, 0

    @property
    def ended(self) -> Job:
        """The job with its last progress, and its peak memory."""
        if self.progress is None:
            return self._job
        peak = max(self._peak, self.progress.memory_bytes or 0)  # A short job ends before the first refresh.
        return replace(self._job, progress=replace(self.progress, memory_bytes=peak))

    def refresh(self) -> None:
        if (progress := self.progress) is None:
            return
        memory = progress.memory_bytes or 0
        with suppress(psutil.Error):
            memory = psutil.Process(self._pid).memory_info().rss
        self._peak = max(self._peak, memory, progress.memory_bytes or 0)
        if time.monotonic() - self._saved_at >= (_MEMORY_SECONDS if progress is self._saved else POLL_SECONDS):
            self._saved, self._saved_at = progress, time.monotonic()
            with suppress(OSError):  # The job itself will say so, if its disk is full too.
                save_job(replace(self._job, progress=replace(progress, memory_bytes=memory)))


def record_start(job: Job) -> None:
    """Record that a job runs, and set room aside to record its end in, should it fill the disk."""
    with suppress(OSError):
        (job.folder / _RESERVE_FILE).write_bytes(os.urandom(_RESERVE_BYTES))  # Zeros might be compressed away.
    save_job(job)


def record_end(job: Job, state: State, error: str = "") -> None:
    """Record how a job ended. Only the holder of its claim may."""
    (job.folder / _RESERVE_FILE).unlink(missing_ok=True)
    if _has_result(job):  # It only appears whole, so the work was done before the end came.
        state, error = State.FINISHED, ""
        with suppress(QuantUIError):  # The result is whole even if it cannot be listed.
            add_result(job.output, job.owner)
    if state is State.FINISHED or not holds_commit(job.output):
        discard_work(job)
    save_job(replace(job, state=state, error=error))
    with job.log.open("a", encoding="utf-8", errors="replace") as log:
        print(f"{time.strftime('%H:%M:%S')}  {state.capitalize()}. {error}".rstrip(), file=log)


def mark_abandoned() -> None:
    """Mark the jobs that are running in name only."""
    for listed in list_jobs(None):
        if listed.state is State.RUNNING:
            # A live runner holds the claim, and the lock's timeout is an OSError.
            with suppress(OSError, QuantUIError), claim(listed, wait_seconds=0):
                job = find_job(listed.id, None)
                if job.state is State.RUNNING:
                    advice = _LOWER_LIMIT if job.owner == LOCAL_OWNER else "Go on with the job."
                    record_end(job, State.INTERRUPTED, f"{_ABANDONED} {advice}")


def _has_result(job: Job) -> bool:
    try:
        record = read_record(job.output)
    except (QuantUIError, OSError):
        return False
    # A job that only converts records the recipe that first made the weights.
    return record.recipe == job.spec.recipe or record.created > job.created
