"""The web process's hold on a model that runs in a worker process."""

import itertools
import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

from quantui.core.child import Child
from quantui.core.errors import QuantUIError
from quantui.core.front_end import remedy
from quantui.core.progress import OnStep, ignore_steps
from quantui.jobs.api_activity import API_ACTIVITY
from quantui.server.orders import ApiError, Event, Loaded, Loading, ModelOptions, Order
from quantui.server.worker_process import work

_POLL_SECONDS = 0.5
_CLAIM_SECONDS = 1.0


class Worker:
    """Takes orders at once, even while its model loads. It ends if it fails, or after `idle_seconds` without any."""

    def __init__(self, options: ModelOptions, idle_seconds: float = math.inf, on_step: OnStep = ignore_steps) -> None:
        shorter = remedy(command=", or serve the model with a shorter --context", page="")
        self._child = Child(work, options, memory_remedy=f"Close other programs{shorter}.")
        self._idle_seconds, self._on_step = idle_seconds, on_step
        self._sender = ThreadPoolExecutor(1)  # A long prompt fills the pipe, and the event loop must not wait.
        self._numbers = itertools.count()
        self._lock, self._settled = threading.Lock(), threading.Event()
        self._listeners: dict[int, Callable[[Event], object]] = {}
        self._loaded: Loaded | None = None
        self._ending: ApiError | None = None
        self._claimed = self.last_used = time.monotonic()
        threading.Thread(target=self._listen, daemon=True).start()

    @property
    def ended(self) -> bool:
        return self._ending is not None

    def wait_until_loaded(self) -> Loaded:
        self._settled.wait()
        if self._ending:
            raise QuantUIError(self._ending.message)
        assert self._loaded
        return self._loaded

    def claim(self) -> bool:
        """Whether it still runs. If so, it does not count as idle for the moment that an order takes to come."""
        with self._lock:
            self._claimed = self.last_used = time.monotonic()
            return not self.ended

    @contextmanager
    def order(self, order: Order, listener: Callable[[Event], object]) -> Iterator[None]:
        """Meanwhile, `listener` is called from another thread. What is unfinished at the end is withdrawn."""
        request = next(self._numbers)
        with self._lock:
            if self._ending:
                raise ApiError(*self._ending.args)
            self._listeners[request], self._claimed = listener, -math.inf
            self._sender.submit(self._child.send, (request, order))
        try:
            with API_ACTIVITY.working():
                yield
        finally:
            with self._lock:
                del self._listeners[request]
                self.last_used = time.monotonic()
                if not self.ended:
                    self._sender.submit(self._child.send, (request, None))

    def end_if_idle(self, seconds: float = 0) -> bool:
        with self._lock:
            now = time.monotonic()
            if self._listeners or now < max(self.last_used + seconds, self._claimed + _CLAIM_SECONDS):
                return self.ended
            self._end(ApiError(503, "The model was unloaded. Send the request again."))
            return True

    def end(self, reason: ApiError) -> None:
        with self._lock:
            self._end(reason)

    def _end(self, reason: ApiError) -> None:
        if self.ended:
            return
        self._ending = reason
        for listener in self._listeners.values():
            _tell(listener, ApiError(*reason.args))
        self._child.kill()
        self._sender.shutdown(wait=False, cancel_futures=True)
        self._settled.set()

    def _listen(self) -> None:
        loading = ExitStack()
        loading.enter_context(API_ACTIVITY.working())
        try:
            while not self.end_if_idle(self._idle_seconds):
                message = self._child.receive(_POLL_SECONDS)
                if isinstance(message, Loading):
                    self._on_step(*message)
                elif isinstance(message, Loaded):
                    loading.close()
                    self._loaded = message
                    self._settled.set()
                else:
                    for request, event in message or ():
                        if listener := self._listeners.get(request):
                            _tell(listener, event)
        except QuantUIError as error:
            self.end(ApiError(500, str(error)))
        finally:
            loading.close()


def _tell(listener: Callable[[Event], object], event: Event) -> None:
    with suppress(RuntimeError):  # Its event loop has closed.
        listener(event)
