"""The task of a search that the page asks for. It is read in a child process, so that no file can harm the app."""

import threading
from functools import lru_cache
from multiprocessing.connection import Connection
from pathlib import Path

from quantui.core.child import Child
from quantui.core.errors import QuantUIError
from quantui.core.paths import typed_path
from quantui.evaluation.task import MAX_ROWS
from quantui.jobs.caller import Limits
from quantui.pipeline.search_task import read_split, refuse_calibrating_on_task
from quantui.planning.job_spec import JobSpec
from quantui.planning.search_plan import TaskShape

_TIMEOUT_SECONDS = 60
_READING = threading.Lock()


def task_shape(spec: JobSpec, uploaded: bool, limits: Limits | None) -> TaskShape:
    """The plan asks at every change of a setting, so a file is read again only once it has changed.

    An upload cannot name a picture's file, since that would be one of this machine's.
    """
    path = typed_path(spec.task or "").absolute()
    try:
        stamp = (status := path.stat()).st_mtime_ns, status.st_size
    except (OSError, ValueError):  # The reader has the words for it.
        stamp = 0, 0
    with _READING:
        shape = _shape(path, stamp, spec.match, spec.recipe.seed, uploaded, limits.task_rows if limits else MAX_ROWS)
    refuse_calibrating_on_task(spec)
    return shape


@lru_cache(maxsize=32)
def _shape(path: Path, stamp: tuple[int, int], match: str | None, seed: int, uploaded: bool, most: int) -> TaskShape:
    with Child(_send_shape, path, match, seed, uploaded, most, memory_remedy="Keep fewer rows.") as child:
        shape: TaskShape | None = child.receive(_TIMEOUT_SECONDS)
    if shape is None:
        raise QuantUIError(f"{path.name} took too long to read. Keep fewer rows.")
    return shape


def _send_shape(connection: Connection, path: Path, match: str | None, seed: int, uploaded: bool, most: int) -> None:
    connection.send(read_split(str(path), match, seed, uploaded, most)[1])
