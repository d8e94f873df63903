"""Jobs on disk, one folder each. The page is only a view of these files."""

import json
import logging
import os
import re
import secrets
import shutil
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from enum import StrEnum
from functools import cache
from itertools import count
from pathlib import Path

from filelock import FileLock

from quantui import paths
from quantui.errors import QuantUIError
from quantui.formats import DEFAULT_FORMAT
from quantui.progress import Progress
from quantui.recipe import Recipe
from quantui.units import format_size

logger = logging.getLogger(__name__)

FORMAT_VERSION = 2  # Version 1 is the same without `recipe.format`.
LOCAL_OWNER = "local"
_LOG_TAIL_BYTES = 32_000
_MAX_STEM = 60


class State(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    FINISHED = "finished"
    FAILED = "failed"
    CANCELLED = "cancelled"
    INTERRUPTED = "interrupted"


@dataclass(frozen=True)
class Order:
    """What to quantize, and how."""

    model: str
    recipe: Recipe
    device: str = "auto"
    report_text: str | None = None
    """The path of a text to score the result on, in place of the built-in one."""
    revision: str | None = None
    """The Hub commit; None for a folder."""


@dataclass(frozen=True, kw_only=True)
class Job:
    id: str
    owner: str
    name: str
    """The name of the result's folder."""
    order: Order
    created: float
    state: State = State.QUEUED
    progress: Progress | None = None
    error: str = ""

    @property
    def active(self) -> bool:
        return self.state in (State.QUEUED, State.RUNNING)

    @property
    def folder(self) -> Path:
        return jobs_folder() / self.id

    @property
    def output(self) -> Path:
        return models_folder() / self.name

    @property
    def log(self) -> Path:
        return self.folder / "log.txt"

    @property
    def cancel_requested(self) -> bool:
        return (self.folder / "cancel").exists()

    def log_tail(self) -> str:
        with self.log.open("ab+") as file:
            file.seek(max(0, file.tell() - _LOG_TAIL_BYTES))
            return file.read().decode(errors="replace")


def jobs_folder() -> Path:
    return paths.home() / "jobs"


def models_folder() -> Path:
    return paths.home() / "models"


def add_job(order: Order, uploads: Sequence[str] = (), owner: str = LOCAL_OWNER) -> Job:
    """Queue a job under a result name that no other job or folder has. It keeps its own copy of `uploads`."""
    job_id = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"
    folder = jobs_folder() / job_id
    try:
        folder.mkdir(parents=True)
        order = _with_copies(order, uploads, folder)
        with FileLock(jobs_folder() / "names.lock"):
            job = Job(id=job_id, owner=owner, name=_free_name(order), order=order, created=time.time())
            save_job(job)
    except OSError as error:
        shutil.rmtree(folder, ignore_errors=True)
        raise QuantUIError(
            f"The job could not be saved in {jobs_folder()} ({error.strerror}). "
            "Free some disk space, or set QUANTUI_HOME to a folder that you can write to."
        ) from error
    return job


def cancel_job(job_id: str, owner: str = LOCAL_OWNER) -> None:
    """Leave a mark for whichever process runs the queue, which is the only one that rewrites a job."""
    for job in list_jobs(owner):
        if job.id == job_id and job.active:
            (job.folder / "cancel").touch()


def list_jobs(owner: str | None = LOCAL_OWNER) -> list[Job]:
    """An owner's jobs, or everyone's for None, newest first."""
    jobs = filter(None, map(_read_job, jobs_folder().glob("*/job.json")))
    return sorted((job for job in jobs if owner in (None, job.owner)), key=lambda job: job.created, reverse=True)


def save_job(job: Job) -> None:
    draft = job.folder / "job.json.new"
    with draft.open("w", encoding="utf-8") as file:
        json.dump({"version": FORMAT_VERSION, **asdict(job)}, file, indent=1)
        file.flush()
        os.fsync(file.fileno())
    with _file_lock(job.folder):
        draft.replace(job.folder / "job.json")


def _file_lock(folder: Path) -> FileLock:
    """Windows cannot replace a file while someone is reading it."""
    return FileLock(folder / "job.lock", poll_interval=0.005)


def _read_job(file: Path) -> Job | None:
    try:
        with _file_lock(file.parent):
            fields = json.loads(file.read_bytes())
        if fields.pop("version") not in (1, FORMAT_VERSION):
            raise ValueError("written by another version of QuantUI")
        recipe = fields["order"].pop("recipe")
        fields["order"] = Order(
            recipe=Recipe(**recipe | {"calibration": tuple(recipe["calibration"])}), **fields["order"]
        )
        fields["progress"] = fields["progress"] and Progress(**fields["progress"])
        job = Job(**fields | {"id": file.parent.name, "state": State(fields["state"])})
    except (OSError, ValueError, LookupError, TypeError, AttributeError, QuantUIError) as error:
        _warn_unreadable(file, repr(error))
        return None
    return replace(job, state=State.CANCELLED) if job.state is State.QUEUED and job.cancel_requested else job


@cache  # The page lists the jobs every second.
def _warn_unreadable(file: Path, cause: str) -> None:
    logger.warning("Skipping the job in %s: %s", file, cause)


def _with_copies(order: Order, uploads: Sequence[str], folder: Path) -> Order:
    copies = {}
    for number, upload in enumerate(uploads, 1):
        target = folder / f"upload-{number}"
        target.mkdir()
        copies[upload] = str(shutil.copy(upload, target))
    calibration = tuple(copies.get(source, source) for source in order.recipe.calibration)
    report_text = order.report_text and copies.get(order.report_text, order.report_text)
    return replace(order, recipe=replace(order.recipe, calibration=calibration), report_text=report_text)


def _free_name(order: Order) -> str:
    source = re.split(r"[/\\]", order.model.rstrip("/\\"))[-1]
    stem = re.sub(r"[^\w.-]+", "-", source)[:_MAX_STEM].strip(".-") or "model"
    target = order.recipe.target_size
    size = format_size(target).replace(".0 ", "").replace(" ", "") if target else f"{order.recipe.bits}bit"
    base = f"{stem}-{order.recipe.method}-{size}"
    if order.recipe.format != DEFAULT_FORMAT:
        base += f"-{order.recipe.format}"
    # Some file systems ignore letter case.
    taken = {job.name.casefold() for job in list_jobs(None)} | {p.name.casefold() for p in models_folder().glob("*")}
    names = (base if number == 1 else f"{base}-{number}" for number in count(1))
    return next(name for name in names if name.casefold() not in taken)
