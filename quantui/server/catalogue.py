"""The models that a server offers: the one that it was started with, or the app's results."""

import threading
import time
from pathlib import Path
from typing import NamedTuple, Protocol

from quantui.backends.footprint import IMPORT_BYTES
from quantui.core.progress import OnStep
from quantui.hardware.memory import available_memory
from quantui.jobs.results import Result, find_result, list_results
from quantui.server.orders import ApiError, Loaded, ModelOptions
from quantui.server.worker import Worker

IDLE_SECONDS = 300
_MOST_LOADED = 2


class Offer(NamedTuple):
    name: str
    created: float


class Catalogue(Protocol):
    """Both may block, and are called from several threads."""

    def offers(self) -> list[Offer]: ...

    def worker(self, name: str) -> tuple[str, Worker]:
        """The model's own name, and its worker, which may still be loading."""


def no_such_model(name: str) -> ApiError:
    message = f"There is no model named {name!r:.200}. GET /v1/models lists them."
    return ApiError(404, message, "model_not_found", "model")


class OneModel:
    """Answers to any name, since many tools have one built in. A worker that crashes is started again."""

    def __init__(self, name: str, options: ModelOptions, on_step: OnStep) -> None:
        self._offer, self._options = Offer(name, time.time()), options
        self._worker, self._lock = Worker(options, on_step=on_step), threading.Lock()
        self._closed = False

    def wait_until_loaded(self) -> Loaded:
        return self._worker.wait_until_loaded()

    def offers(self) -> list[Offer]:
        return [self._offer]

    def worker(self, name: str) -> tuple[str, Worker]:
        with self._lock:
            if self._worker.ended and not self._closed:
                self._worker = Worker(self._options)
            return self._offer.name, self._worker

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._worker.end(ApiError(503, "The server is stopping. Send the request again once it is back."))


class _Weights(NamedTuple):
    """A result that is made again under the same name is another model."""

    folder: Path
    stamp: str
    size: int


class Results:
    """Each is loaded when it is first asked for, and unloaded when it is idle or its memory is needed."""

    def __init__(self) -> None:
        self._workers: dict[_Weights, Worker] = {}
        self._lock = threading.Lock()

    def offers(self) -> list[Offer]:
        return [Offer(result.name, result.created) for result in list_results()]

    def worker(self, name: str) -> tuple[str, Worker]:
        if (result := find_result(name)) is None:
            raise no_such_model(name)
        weights = _Weights(result.folder, result.listing.weights, result.size_bytes)
        with self._lock:
            if weights not in self._workers or not self._workers[weights].claim():
                self._make_room(result)
                self._workers[weights] = Worker(ModelOptions(str(result.folder)), IDLE_SECONDS)
            return name, self._workers[weights]

    def _make_room(self, result: Result) -> None:
        self._workers = {weights: worker for weights, worker in self._workers.items() if not worker.ended}
        for weights, worker in sorted(self._workers.items(), key=lambda item: item[1].last_used):
            if not self._has_room(result) and worker.end_if_idle():
                del self._workers[weights]
        if self._workers and not self._has_room(result):
            message = f"{result.name} cannot be loaded while other models are answering. Try again shortly."
            raise ApiError(429, message, "rate_limit_exceeded")

    def _has_room(self, result: Result) -> bool:
        # Mapped weights count as available memory, so those already loaded are counted again.
        needed = IMPORT_BYTES + result.size_bytes + sum(weights.size for weights in self._workers)
        return len(self._workers) < _MOST_LOADED and needed <= available_memory()
