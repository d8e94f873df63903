"""What a job does as it starts and ends, whether the queue runs it or a terminal."""

from __future__ import annotations

import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from quantui.checkpoint.destination import holds_commit
from quantui.errors import QuantUIError
from quantui.jobs.store import Job, Order, State, claim, discard_work, find_job, list_jobs, save_job
from quantui.progress import OnProgress
from quantui.quality.record import read_record

if TYPE_CHECKING:
    from quantui.pipeline.job import Result

POLL_SECONDS = 0.25
_ABANDONED = (
    "Its process was killed, or the machine went down. "
    'If a terminal says "Killed", memory ran out: set a lower --max-memory.'
)


def run_order(order: Order, output: Path, on_progress: OnProgress) -> Result:
    from quantui.pipeline.job import run_job  # Brings in torch, which the web process must not.

    options = {name: value for name, value in vars(order).items() if name not in ("model", "recipe")}
    return run_job(order.model, output, order.recipe, **options, on_progress=on_progress)


def settle(job: Job, state: State, error: str = "") -> None:
    """Record how a job ended. Only the holder of its claim may."""
    if _has_result(job):  # It only appears whole, so the work was done before the end came.
        state, error = State.FINISHED, ""
    if state is State.FINISHED or not holds_commit(job.output):
        discard_work(job)
    save_job(replace(job, state=state, error=error))
    with job.log.open("a", encoding="utf-8", errors="replace") as log:
        print(f"{time.strftime('%H:%M:%S')}  {state.capitalize()}. {error}".rstrip(), file=log)


def settle_abandoned() -> None:
    """Mark the jobs that are running in name only."""
    for listed in list_jobs(None):
        if listed.state is State.RUNNING:
            # A live runner holds the claim, and the lock's timeout is an OSError.
            with suppress(OSError, QuantUIError), claim(listed, wait_seconds=0):
                job = find_job(listed.id, None)
                if job.state is State.RUNNING:
                    settle(job, State.INTERRUPTED, _ABANDONED)


def _has_result(job: Job) -> bool:
    try:
        return read_record(job.output).recipe == job.order.recipe
    except (QuantUIError, OSError):
        return False
