"""A model in a process of its own, so that unloading frees its memory and a crash harms nothing else."""

import itertools
import math
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import psutil

from quantui.backends.registry import choose_backend
from quantui.core.child import Child
from quantui.core.errors import QuantUIError
from quantui.core.progress import OnStep
from quantui.engine.context import AUTO_CONTEXT, Footprint
from quantui.engine.context import MAX_RUNNING as MAX_RUNNING
from quantui.engine.reply import DEFAULT_CONTEXT, MAX_CONTEXT
from quantui.engine.request import Event
from quantui.formats.encoding import encoding_of
from quantui.models.registry import running_spec
from quantui.models.spec import ModelSpec
from quantui.sources.generation_config import read_generation_config
from quantui.sources.hub import using_token
from quantui.sources.source import Source, fetch_side_files, inspect_source

_POLL_SECONDS = 0.5


@dataclass(frozen=True)
class ModelOptions:
    model: str
    backend: str = "auto"
    context: int = DEFAULT_CONTEXT
    """Or AUTO_CONTEXT. A request to such a worker keeps to the pool's `affordable_context`."""
    trust_remote_code: bool = False
    revision: str | None = None
    kv_bits: int = 16
    speculation: bool = True
    draft: str | None = None
    chat_template: str | None = None
    """Jinja source, in place of the model's own."""
    base: str | None = None


@dataclass(frozen=True)
class Client:
    """A front end that uses models on someone's behalf."""

    name: str
    owner: str = ""
    """No two owners share a worker, since one may read models that another may not."""
    keep_alive: float = field(default=math.inf, compare=False)
    """Seconds for which a model stays loaded after this client has used it."""
    max_loaded: float = field(default=math.inf, compare=False)
    """Of the models that it alone uses."""
    token: str | None = field(default=None, compare=False, repr=False)
    inspect: Callable[..., Source] = field(default=inspect_source, compare=False)
    """May refuse the model."""
    loads_at_once: bool = field(default=True, compare=False)
    """If not, a worker stays small until it is told to load, and takes longer to size some families."""
    memory_remedy: str = field(default="Close other programs.", compare=False)


class ModelFacts(NamedTuple):
    """What is known of a model before it loads."""

    needed_bytes: int
    """With one context full: the shortest, if memory is to decide."""
    quantized: bool
    sampling: dict[str, Any]
    """Its own defaults."""


class Loading(NamedTuple):
    stage: str = "Loading"
    done: int = 0
    total: int = 0


class Loaded(NamedTuple):
    backend: str
    context: int
    general_path: str
    slots: int
    contexts: range
    """Those that a request may ask for, and get what a worker of its own would give."""
    serves_auto: bool
    token_bytes: float
    """The memory that each token takes past what `needed_bytes` counted."""


@dataclass(frozen=True)
class WorkerMemory:
    resident: int = 0
    private: int = 0
    """What unloading would add to the free memory. Mapped weights count as free already."""
    vram: int = 0


class ModelWorker:
    """The parent's end. It takes requests from the start of loading, from any thread."""

    def __init__(self, options: ModelOptions, client: Client, threads: int | None) -> None:
        try:
            self._child = Child(_work, options, client, threads, memory_remedy=client.memory_remedy)
        except OSError as error:
            message = f"The model's process could not start ({error.strerror}). Close other programs."
            raise QuantUIError(message) from error
        self.options, self.pid, self.progress = options, self._child.pid, Loading()
        self.facts, self.loaded = Future[ModelFacts](), Future[Loaded]()
        for future in (self.facts, self.loaded):
            future.set_running_or_notify_cancel()  # So that one waiter cannot cancel it for the others.
        self.in_memory = False
        """From the start of loading."""
        self.ended, self._reason = threading.Event(), QuantUIError("")
        self._sender = ThreadPoolExecutor(1)  # A long prompt fills the pipe, and an event loop must not wait.
        self._listeners: dict[int, Callable[[Event], object]] = {}
        self._ids, self._lock, self._vram = itertools.count(), threading.RLock(), 0
        threading.Thread(target=self._listen, daemon=True).start()

    @property
    def memory(self) -> WorkerMemory:
        with suppress(psutil.Error):
            held = psutil.Process(self.pid).memory_info()
            return WorkerMemory(held.rss, held.rss - getattr(held, "shared", 0), self._vram)
        return WorkerMemory()

    def serves(self, wanted: ModelOptions) -> bool:
        """Once it has loaded, it also serves other contexts, and the backend that `auto` chose."""
        if not self.loaded.done() or self.loaded.exception():
            return wanted == self.options
        own, loaded = self.options, self.loaded.result()
        same_model = replace(wanted, backend=own.backend, context=own.context) == own
        long_enough = loaded.serves_auto if wanted.context == AUTO_CONTEXT else wanted.context in loaded.contexts
        return same_model and wanted.backend in (own.backend, loaded.backend) and long_enough

    def load(self, free_bytes: int, beside_bytes: int = 0) -> None:
        """`free_bytes` is for its weights and all its caches. Other models that load now need `beside_bytes`."""
        with self._lock:
            self._send("load", free_bytes, beside_bytes)
            self.in_memory = not self.ended.is_set()

    @contextmanager
    def submit(self, request: object, listener: Callable[[Any], object]) -> Iterator[Callable[[], None]]:
        """Takes a `Request` or a `Query`, and gives a function that resumes it.

        Another thread calls `listener`. What is left at the end is aborted.
        """
        request_id = next(self._ids)
        with self._lock:
            if self.ended.is_set():
                raise self._reason
            self._listeners[request_id] = listener
            self._send("submit", request_id, request)
        try:
            yield lambda: self._send("resume", request_id)
        finally:
            with self._lock:
                del self._listeners[request_id]
                self._send("abort", request_id)

    def end(self, reason: QuantUIError) -> None:
        """Whatever waits for it gets the `reason`."""
        with self._lock:
            if self.ended.is_set():
                return
            self._reason, self.in_memory = reason, False
            self.ended.set()
            self._child.kill()
            self._sender.shutdown(wait=False, cancel_futures=True)
            for future in (self.facts, self.loaded):
                if not future.done():
                    future.set_exception(reason)
            self._deliver([(request_id, reason) for request_id in self._listeners])

    def _send(self, *message: object) -> None:
        with self._lock:
            if not self.ended.is_set():
                self._sender.submit(self._child.send, message)

    def _listen(self) -> None:
        try:
            while not self.ended.is_set():
                message = self._child.receive(_POLL_SECONDS)
                with self._lock:
                    if message is not None and not self.ended.is_set():
                        self._take(message)
        except QuantUIError as error:
            self.end(error)

    def _take(self, message: Any) -> None:
        if isinstance(message, ModelFacts):
            self.facts.set_result(message)
        elif isinstance(message, Loading):
            self.progress = message
        elif isinstance(message, Loaded):
            self.loaded.set_result(message)
        else:
            events, vram = message
            self._vram = vram or self._vram
            self._deliver(events)

    def _deliver(self, events: list[tuple[int, Event]]) -> None:
        for request_id, event in events:
            if listener := self._listeners.get(request_id):
                with suppress(RuntimeError):  # Its event loop has closed.
                    listener(event)


def _contexts_served(spec: ModelSpec, context: int) -> range:
    # Past its steady positions a model makes no guesses, and may run on a slower decoder. A shorter context need not.
    steady = spec.steady_positions
    shortest = steady + 1 if steady and context > steady else 2
    return range(shortest, (MAX_CONTEXT if context == spec.max_positions else context) + 1)


def _work(connection: Connection, options: ModelOptions, client: Client, threads: int | None) -> None:
    """The child's end. It imports torch late, so that a wrong name is refused without waiting for that."""

    def report(stage: str) -> OnStep:
        return lambda done, total: connection.send(Loading(stage, done, total))

    with using_token(client.token), suppress(EOFError, ConnectionError):  # The parent has ended.
        source = client.inspect(
            options.model, revision=options.revision, trust_remote_code=options.trust_remote_code, base=options.base
        )
        draft = None
        if options.draft is not None:
            draft = client.inspect(options.draft, revision=None, trust_remote_code=options.trust_remote_code)
        sources = [source, *filter(None, [draft])]
        for each in sources:
            encoding_of(each)  # Refuses an unreadable format before it is downloaded.
            fetch_side_files(each)
        if client.loads_at_once:
            import torch  # noqa: F401 - or a second process would import it to trace the model.
        footprint = Footprint(sources, options.backend, options.kv_bits)
        defaults = read_generation_config(source.folder, source.config).sampling
        connection.send(ModelFacts(footprint.needed_bytes(options.context), source.quantized, defaults))
        _, free_bytes, beside_bytes = connection.recv()
        from quantui.engine.opening import Running, open_model
        from quantui.engine.scheduler import Scheduler
        from quantui.engine.worker_loop import WorkerLoop

        footprint = replace(footprint, backend=choose_backend(options.backend))
        context = options.context or footprint.fitting_context(free_bytes, beside_bytes)
        running = Running(options.backend, context, threads, options.kv_bits, options.speculation, draft)
        running = replace(running, chat_template=options.chat_template)
        processor, decoder, speculator = open_model(source, running, report("Downloading"), report("Loading"))
        footprint, context = replace(footprint, backend=processor.backend), processor.context
        fitted = options.context == AUTO_CONTEXT
        slots = footprint.slots_beside(context, free_bytes) if fitted else footprint.slots(context, free_bytes)
        contexts = _contexts_served(running_spec(source), context)
        fit = fitted or context == footprint.longest, footprint.token_bytes(context) if fitted else 0
        connection.send(Loaded(processor.backend, context, processor.general_path, slots, contexts, *fit))
        WorkerLoop(connection, processor, Scheduler(decoder, slots, speculator), client.memory_remedy).run()
