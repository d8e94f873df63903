"""Who may compute when, so that a measured speed is the model's own."""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from quantui.jobs.store import State, list_jobs

_POLL_SECONDS = 0.1


class Stopped(Exception):
    """The user asked for the work to end."""


class Line:
    """A lock that is given out in the order it was asked for, so that a long batch shuts nobody out."""

    def __init__(self) -> None:
        self._waiting = deque[object]()
        self._moved = threading.Condition()

    @property
    def busy(self) -> bool:
        return bool(self._waiting)

    @contextmanager
    def turn(self, stop: threading.Event) -> Iterator[None]:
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


class Cpu:
    def __init__(self) -> None:
        self.timed = Line()
        """Replies and speed tests."""
        self.untimed = Line()
        """Scoring and converting, which take too long to make a chat wait for them."""

    @property
    def crowded(self) -> bool:
        """Whether other work is slowing whatever is timed now."""
        return self.untimed.busy or any(job.state is State.RUNNING for job in list_jobs(None))
