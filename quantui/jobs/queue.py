"""The background thread that runs queued jobs, oldest first, each in a child process."""

import logging
import threading
import time
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout

from quantui.errors import QuantUIError
from quantui.jobs.child import Child
from quantui.jobs.results import find_result
from quantui.jobs.store import Job, Order, State, jobs_folder, list_jobs, save_job
from quantui.pipeline.workspace import discard_partial

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.25
_RETRY_SECONDS = 10
_MEMORY_REMEDY = "Close other programs, unload the chat models, or use fewer or shorter calibration samples."
_INTERRUPTED = "The app stopped while this job was running. Start the job again."
_DONE = "done"


class JobQueue:
    """Runs jobs while its `with` block lasts. Apps that share a home folder share one queue, by taking turns."""

    def __init__(self) -> None:
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="job queue", daemon=True)
        self._turn = FileLock(jobs_folder() / "queue.lock", blocking=False)

    def __enter__(self) -> Self:
        try:
            jobs_folder().mkdir(parents=True, exist_ok=True)
            self._take_turn(run=False)
        except OSError as error:
            raise QuantUIError(
                f"Cannot write to {jobs_folder()} ({error.strerror}). Set QUANTUI_HOME to a writable folder."
            ) from error
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        self._thread.join()

    def _serve(self) -> None:
        while not self._closing.wait(2 * _POLL_SECONDS):
            try:
                self._take_turn(run=True)
            except Exception:  # A full disk, say, must not end the queue for good.
                logger.exception("The job queue will try again in %d s", _RETRY_SECONDS)
                self._closing.wait(_RETRY_SECONDS)

    def _take_turn(self, *, run: bool) -> None:
        try:
            self._turn.acquire()
        except Timeout:
            return
        try:
            jobs = list_jobs(None)
            for job in jobs:
                if job.state is State.RUNNING:  # Its runner would still hold the lock if it were alive.
                    _settle(job, State.INTERRUPTED, _INTERRUPTED)
            queued = [job for job in jobs if job.state is State.QUEUED]
            if run and queued:
                self._run(replace(queued[-1], state=State.RUNNING))
        finally:
            self._turn.release()

    def _run(self, job: Job) -> None:
        if job.output.exists():
            error = f"The folder {job.output} appeared while this job waited. Start the job again for a new name."
            save_job(replace(job, state=State.FAILED, error=error))
            return
        save_job(job)
        try:
            child = Child(_quantize, job.order, job.output, memory_remedy=_MEMORY_REMEDY, log=job.log)
            try:
                state = self._follow(job, child)
            finally:
                child.kill()
        except QuantUIError as error:
            _settle(job, State.FAILED, str(error))
        except OSError as error:
            _settle(job, State.FAILED, f"The job could not go on ({error.strerror}). Free some disk space or memory.")
        else:
            _settle(job, state, _INTERRUPTED if state is State.INTERRUPTED else "")

    def _follow(self, job: Job, child: Child) -> State:
        unsaved, saved_at = None, 0.0
        while not job.cancel_requested:
            if self._closing.is_set():
                return State.INTERRUPTED
            message = child.receive(_POLL_SECONDS)
            if message == _DONE:
                return State.FINISHED
            unsaved = message or unsaved
            if unsaved and time.monotonic() - saved_at >= _POLL_SECONDS:
                save_job(replace(job, progress=unsaved))
                unsaved, saved_at = None, time.monotonic()
        return State.CANCELLED


def _settle(job: Job, state: State, error: str) -> None:
    discard_partial(job.output)
    if find_result(job.name, job.owner):  # It only appears whole, so the work was done before the end came.
        state, error = State.FINISHED, ""
    save_job(replace(job, state=state, error=error, progress=None))
    with job.log.open("a", encoding="utf-8", errors="replace") as log:
        print(f"{time.strftime('%H:%M:%S')}  {state.capitalize()}. {error}".rstrip(), file=log)


def _quantize(connection: Connection, order: Order, output: Path) -> None:
    logger.info("Quantizing %s into %s", order.model, output.name)
    from quantui.pipeline.job import run_job  # Brings in torch, which only the child may do.

    run_job(
        order.model,
        output,
        order.recipe,
        device=order.device,
        revision=order.revision,
        report_text=order.report_text,
        on_progress=connection.send,
    )
    connection.send(_DONE)
