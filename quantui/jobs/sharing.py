"""Who may compute when, so that a measured speed is the model's own."""

import threading
import time
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress

import psutil

from quantui.engine.pool import ModelPool
from quantui.engine.worker import Client
from quantui.jobs.owners import LOCAL_OWNER
from quantui.jobs.store import State, list_jobs

API_CLIENT = Client("api", LOCAL_OWNER, keep_alive=300, max_loaded=2)
"""The app's API. It waits for no lock, so whatever it overlaps is marked as crowded."""
PAGE_HELPERS: set[int] = set()
"""The ids of the processes that help to draw the page, whose work counts as its own."""
_POLL_SECONDS = 0.1
# What the app's own processes may compute beside a timed model: seconds, and a share of the time that passes.
_CHILDREN_ALLOWANCE = 0.1, 0.02
_PAGE_ALLOWANCE = 0.5, 0.4  # The web process draws the replies as they grow.


class Stopped(Exception):
    """The user asked for the work to end."""


class FairLock:
    """A lock that is given out in the order it was asked for, so that a long batch shuts nobody out."""

    def __init__(self) -> None:
        self._waiting = deque[object]()
        self._moved = threading.Condition()

    @property
    def busy(self) -> bool:
        return bool(self._waiting)

    @contextmanager
    def hold(self, stop: threading.Event) -> Iterator[None]:
        place = object()
        try:
            with self._moved:
                self._waiting.append(place)
                while self._waiting[0] is not place and not stop.is_set():
                    self._moved.wait(_POLL_SECONDS)
            if stop.is_set():
                raise Stopped
            yield
        finally:
            with self._moved:
                self._waiting.remove(place)
                self._moved.notify_all()


class CpuSharing:
    def __init__(self, pool: ModelPool) -> None:
        self.pool = pool
        self.timed = FairLock()
        """Replies and speed tests."""
        self.untimed = FairLock()
        """Scoring and converting, which take too long to make a chat wait for them."""

    @property
    def crowded(self) -> bool:
        """Whether other work is slowing whatever is timed now."""
        serving = self.pool.used_since(API_CLIENT, time.monotonic())
        return serving or self.untimed.busy or any(job.state is State.RUNNING for job in list_jobs(None))

    def watch(self, timed: Collection[int]) -> "ContentionMonitor":
        """From now on. `timed` has the ids of the processes whose speed is measured."""
        return ContentionMonitor(self, timed)


class ContentionMonitor:
    """Counts the CPU time of all the app's other processes, so that work which does not announce itself is seen."""

    def __init__(self, cpu: CpuSharing, timed: Collection[int]) -> None:
        self._cpu, self._timed = cpu, timed
        self._was_crowded = cpu.crowded
        self._began, self._used = time.monotonic(), _cpu_seconds(timed)

    @property
    def crowded(self) -> bool:
        """Whether other work has had a share of the CPU. Ask before the timed processes end."""
        passed = time.monotonic() - self._began
        uses = zip(self._used, _cpu_seconds(self._timed), (_PAGE_ALLOWANCE, _CHILDREN_ALLOWANCE), strict=True)
        worked = any(now - before > seconds + share * passed for before, now, (seconds, share) in uses)
        served = self._cpu.pool.used_since(API_CLIENT, self._began)
        return worked or served or self._was_crowded or self._cpu.crowded


def _cpu_seconds(timed: Collection[int]) -> tuple[float, float]:
    """Of this process, and of all that it has started, without the timed ones and theirs."""
    app = psutil.Process()
    own = app.cpu_times()
    page, children = 0 if app.pid in timed else own.user + own.system, own.children_user + own.children_system
    for process in app.children(recursive=True):
        with suppress(psutil.Error):
            line = {each.pid for each in (process, *process.parents())} - {app.pid}
            if line & PAGE_HELPERS:
                page += sum(process.cpu_times()[:4])
            elif line.isdisjoint(timed):
                children += sum(process.cpu_times()[:4])
    return page, children
