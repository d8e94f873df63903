"""One chat model, held in a process of its own. It computes only when asked, a slice of time at once."""

import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from multiprocessing.connection import Connection
from statistics import median
from time import perf_counter
from typing import TYPE_CHECKING, Any

import psutil

from quantui.backends.footprint import IMPORT_BYTES, chat_bytes
from quantui.core.child import Child, report_failure
from quantui.core.errors import QuantUIError
from quantui.engine.reply import DEFAULT_CONTEXT, Reply, Sampling, TokenScore
from quantui.formats.encoding import encoding_of
from quantui.jobs.caller import Caller
from quantui.jobs.preflight import admit_source
from quantui.jobs.sharing import Stopped
from quantui.models.spec import model_spec
from quantui.sources.generation_config import read_generation_config
from quantui.sources.hub import using_token
from quantui.sources.source import Source, fetch, fetch_side_files

if TYPE_CHECKING:
    from quantui.engine.model import Model

_POLL_SECONDS = 0.1
_SLICE_SECONDS = 0.15
_STOP_GRACE_SECONDS = 2.0
_MEMORY_REMEDY = "Close other programs, lower Longest conversation in Chat settings, or set one side to No model."

Messages = list[dict[str, Any]]


@dataclass(frozen=True)
class ChatModel:
    model: str
    backend: str = "auto"
    context: int = DEFAULT_CONTEXT
    trust_remote_code: bool = False
    revision: str | None = None
    listed: bool = False
    """Whether `model` is the folder of one of the caller's results, which needs no admitting."""


@dataclass(frozen=True)
class ModelFacts:
    """What is known of a model before it loads."""

    needed_bytes: int
    """With its context full."""
    quantized: bool
    sampling: dict[str, Any]
    """Its own defaults."""


@dataclass(frozen=True)
class Loading:
    stage: str = "Loading"
    done: int = 0
    total: int = 0


@dataclass(frozen=True)
class Memory:
    resident: int = 0
    private: int = 0
    """What unloading would add to the free memory. Mapped weights count as free already."""
    vram: int = 0


class ChatWorker:
    def __init__(self, model: ChatModel, caller: Caller) -> None:
        self._child = Child(_serve, model, caller, memory_remedy=_MEMORY_REMEDY)
        self.pid = self._child.pid
        self._facts: ModelFacts | None = None
        self._why_gone = ""
        self.in_memory = self.loaded = False
        """In memory from the start of loading."""
        self.memory = Memory()

    @property
    def alive(self) -> bool:
        return self._child.alive

    def unload(self, why: str = "The model was unloaded. Ask again, and it loads again.") -> None:
        self._why_gone, self.in_memory, self.loaded = why, False, False
        self._child.kill()

    def facts(self, stop: threading.Event) -> ModelFacts:
        facts: ModelFacts = self._facts or self._while_starting(stop)
        self._facts = facts
        return facts

    def needs(self, stop: threading.Event) -> int:
        return self.facts(stop).needed_bytes

    def start_loading(self) -> None:
        if not self.in_memory and not self._why_gone:
            self.in_memory = True
            self._child.send("load")

    def load(self, stop: threading.Event) -> Iterator[Loading]:
        self.start_loading()
        while not self.loaded:
            message = self._while_starting(stop)
            if isinstance(message, Loading):
                yield message
            else:
                self.memory, self.loaded = message, True

    def begin(self, messages: Messages, sampling: Sampling, stop: threading.Event) -> Reply:
        """The first slice of a reply."""
        return self._ask(stop, "begin", messages, sampling)

    def go_on(self, stop: threading.Event) -> Reply:
        return self._ask(stop, "go_on")

    def review(self, messages: Messages, tokens: list[int], limit: int, stop: threading.Event) -> list[TokenScore]:
        return self._ask(stop, "review", messages, tokens, limit)

    def _ask(self, stop: threading.Event, *request: object) -> Any:
        self._child.send(request)
        answer, self.memory = self._receive(stop, _STOP_GRACE_SECONDS)
        return answer

    def _while_starting(self, stop: threading.Event) -> Any:
        try:
            return self._receive(stop, 0)
        except QuantUIError as error:
            self.unload(str(error))
            raise

    def _receive(self, stop: threading.Event, grace: float) -> Any:
        """A child does not listen while it works, so one that outlasts the `grace` after a stop is ended."""
        try:
            while not stop.is_set():
                if (message := self._child.receive(_POLL_SECONDS)) is not None:
                    return message
            if grace and (message := self._child.receive(grace)) is not None:
                return message
        except QuantUIError:
            if self._why_gone:
                raise QuantUIError(self._why_gone) from None
            raise
        self.unload()
        raise Stopped


def _serve(connection: Connection, choice: ChatModel, caller: Caller) -> None:
    def steps(stage: str) -> Callable[[int, int], None]:
        return lambda done, total: connection.send(Loading(stage, done, total))

    with using_token(caller.token), suppress(EOFError, ConnectionError):  # The app has ended.
        limits = None if choice.listed else caller.limits
        source = admit_source(choice.model, limits, choice.revision, choice.trust_remote_code)
        encoding_of(source)  # Refuses an unreadable format before it is downloaded.
        fetch_side_files(source)
        defaults = read_generation_config(source.folder, source.config).sampling
        connection.send(ModelFacts(_needed_bytes(source, choice), source.quantized, defaults))
        connection.recv()
        fetch(source, steps("Downloading"))
        connection.send(Loading())
        from quantui.engine.model import load  # Brings in torch, which only the child may do.

        model = load(
            source.name,
            backend=choice.backend,
            context=choice.context,
            revision=source.revision,
            trust_remote_code=choice.trust_remote_code,
            on_step=steps("Loading"),
        )
        connection.send(_memory(model))
        _answer_requests(connection, model)


def _answer_requests(connection: Connection, model: "Model") -> None:
    replies: Iterator[Reply] = iter(())
    while True:
        kind, *arguments = connection.recv()
        try:
            if kind == "begin":
                replies = slices(model.stream(arguments[0], **asdict(arguments[1])))
            answer = model.review(*arguments) if kind == "review" else next(replies)
        except Exception as error:
            report_failure(connection, error, _MEMORY_REMEDY)
        else:
            connection.send((answer, _memory(model)))


def slices(replies: Iterator[Reply]) -> Iterator[Reply]:
    """The reply after each slice of time, with the speed of its median token, which a brief stall does not move."""
    seconds: list[float] = []
    opened = last = perf_counter()
    for reply in replies:
        now = perf_counter()
        seconds.append(now - last)
        last = now
        if reply.finish_reason or now - opened > _SLICE_SECONDS:
            yield replace(reply, tokens_per_second=1 / median(seconds[1:] or seconds))
            opened = last = perf_counter()


def _needed_bytes(source: Source, choice: ChatModel) -> int:
    empty, full = (chat_bytes(model_spec(source), None, length, choice.backend) for length in (0, choice.context))
    return IMPORT_BYTES + source.weight_bytes + full - empty


def _memory(model: "Model") -> Memory:
    import torch

    held = psutil.Process().memory_info()
    gpus = range(torch.cuda.device_count()) if model.backend == "cuda" else ()
    return Memory(held.rss, held.rss - getattr(held, "shared", 0), sum(map(torch.cuda.memory_reserved, gpus)))
