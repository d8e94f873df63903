"""When the app's API computes, which slows whatever is being timed beside it."""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager


class Activity:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._open, self._ended = 0, -math.inf

    @contextmanager
    def working(self) -> Iterator[None]:
        with self._lock:
            self._open += 1
        try:
            yield
        finally:
            with self._lock:
                self._open, self._ended = self._open - 1, time.monotonic()

    def worked_since(self, moment: float) -> bool:
        """`moment` is a reading of `time.monotonic`."""
        with self._lock:
            return self._open > 0 or self._ended >= moment


API_ACTIVITY = Activity()
"""Loading a model and answering a request both count."""
