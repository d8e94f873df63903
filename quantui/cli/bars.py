"""Progress on stderr: a bar for each stage on a terminal, and an occasional line anywhere else."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, TaskID, TextColumn
from rich.progress import Progress as Bars

from quantui.core.progress import OnProgress, Progress
from quantui.core.units import format_duration

_SECONDS_BETWEEN_LINES = 10


@contextmanager
def progress_bars() -> Iterator[OnProgress]:
    console = Console(stderr=True)
    if not console.is_interactive:
        yield _Lines()
        return
    columns = TextColumn("{task.description:<22}"), BarColumn(), TextColumn("{task.fields[detail]}")
    with Bars(*columns, console=console, transient=True, redirect_stdout=False) as bars:
        tasks: dict[str, TaskID] = {}

        def show(progress: Progress) -> None:
            if progress.title not in tasks:
                for earlier in tasks.values():
                    bars.update(earlier, total=1, completed=1, detail="done")
                tasks[progress.title] = bars.add_task(progress.title, detail="")
            bars.update(tasks[progress.title], total=progress.total, completed=progress.done, detail=_detail(progress))

        yield show


class _Lines:
    def __init__(self) -> None:
        self._stage, self._printed = "", 0.0

    def __call__(self, progress: Progress) -> None:
        if progress.title != self._stage or time.monotonic() - self._printed >= _SECONDS_BETWEEN_LINES:
            self._stage, self._printed = progress.title, time.monotonic()
            print(f"{progress.title}: {_detail(progress)}", file=sys.stderr, flush=True)


def _detail(progress: Progress) -> str:
    parts = [progress.steps_done()] if progress.unit == "bytes" or progress.total > 1 else []
    if progress.seconds_left is not None:
        parts.append(f"about {format_duration(progress.seconds_left)} left")
    return ", ".join(parts) or "working"
