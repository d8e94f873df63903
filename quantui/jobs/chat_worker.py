"""One chat model, held in a process of its own between turns."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from multiprocessing.connection import Connection

from quantui.checkpoint.source import inspect_source
from quantui.jobs.child import Child, report_failure
from quantui.runtime.reply import DEFAULT_CONTEXT, Reply, Sampling

_POLL_SECONDS = 0.1
_STOP_GRACE_SECONDS = 2.0
_MEMORY_REMEDY = "Close other programs, lower the context length, or chat with one model at a time."
_READY, _STOP, _DONE = "ready", "stop", "done"

Messages = list[dict[str, str]]


@dataclass(frozen=True)
class ChatModel:
    model: str
    backend: str = "auto"
    context: int = DEFAULT_CONTEXT


@dataclass(frozen=True)
class Loading:
    done: int = 0
    total: int = 0


class ChatWorker:
    def __init__(self, model: ChatModel) -> None:
        self._child = Child(_serve, model, memory_remedy=_MEMORY_REMEDY)
        self._loaded = False

    @property
    def alive(self) -> bool:
        return self._child.alive

    def unload(self) -> None:
        self._child.kill()

    def load(self, stop: threading.Event) -> Iterator[Loading]:
        """Wait for the model. A stop or a failure ends the worker."""
        try:
            while not self._loaded and not stop.is_set():
                message = self._child.receive(_POLL_SECONDS)
                self._loaded = message == _READY
                if isinstance(message, Loading):
                    yield message
        finally:
            if not self._loaded:
                self.unload()

    def stream(self, messages: Messages, sampling: Sampling, stop: threading.Event) -> Iterator[Reply]:
        self._child.send((messages, sampling))
        deadline = None
        while (message := self._child.receive(_POLL_SECONDS)) != _DONE:
            if message:
                yield message
            if stop.is_set() and deadline is None:
                self._child.send(_STOP)
                deadline = time.monotonic() + _STOP_GRACE_SECONDS
            if deadline and time.monotonic() > deadline:  # It only listens between tokens, and a prompt can be long.
                self.unload()
                return


def _serve(connection: Connection, choice: ChatModel) -> None:
    inspect_source(choice.model)  # A wrong name is refused without waiting for torch.
    from quantui.runtime.model import load  # Brings in torch, which only the child may do.

    model = load(
        choice.model,
        backend=choice.backend,
        context=choice.context,
        on_step=lambda done, total: connection.send(Loading(done, total)),
    )
    with suppress(EOFError, ConnectionError):  # The app has ended.
        connection.send(_READY)
        _answer_requests(connection, model.stream)


def _answer_requests(connection: Connection, stream: Callable[..., Iterator[Reply]]) -> None:
    while True:
        request = connection.recv()
        if request == _STOP:
            continue
        messages, sampling = request
        try:
            for reply in stream(messages, **asdict(sampling)):
                connection.send(reply)
                if connection.poll():
                    break
        except ConnectionError:
            raise
        except Exception as error:
            report_failure(connection, error, _MEMORY_REMEDY)
        else:
            connection.send(_DONE)
