"""The loaded models of every front end, the memory that they take, and which must make way."""

import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from quantui.core.errors import QuantUIError
from quantui.engine.worker import Client, ModelOptions, ModelWorker
from quantui.hardware.memory import available_memory

MAX_LOADED = 4
_EXPIRY_SECONDS = 0.5
_UNLOADED = "The model was unloaded. Ask again, and it loads again."


class UnloadedError(QuantUIError):
    """Nothing is wrong with the model or the request."""


class PoolFullError(QuantUIError):
    def __init__(self) -> None:
        super().__init__("The model cannot be loaded while other models are answering. Try again shortly.")


@dataclass(eq=False)
class _PooledModel:
    owner: str
    options: ModelOptions
    version: str
    worker: ModelWorker
    uses: Counter[Client] = field(default_factory=Counter)
    """Those under way."""
    expiries: dict[Client, float] = field(default_factory=dict)
    """Until when each client wants it kept."""


class ModelPool:
    def __init__(self, threads: int | None = None) -> None:
        self._threads, self._lock = threads, threading.RLock()
        self._all: list[_PooledModel] = []
        """The least recently used first."""
        self._last_used: dict[Client, float] = {}
        self._closed = ""

    @contextmanager
    def use(self, options: ModelOptions, client: Client, version: str = "") -> Iterator[ModelWorker]:
        """The model's worker, which meanwhile makes way for no other. `version` changes when its weights do."""
        with self._lock:
            if self._closed:
                raise UnloadedError(self._closed)
            found = (each for each in self._of(client.owner, options) if each.version == version)
            entry = next(found, None) or self._start(options, client, version)
            self._all = [*(each for each in self._entries if each is not entry), entry]
            entry.uses[client] += 1
            entry.expiries[client] = math.inf
        try:
            yield entry.worker
        finally:
            with self._lock:
                entry.uses -= Counter([client])
                self._last_used[client] = time.monotonic()
                if client in entry.expiries:
                    entry.expiries[client] = time.monotonic() + client.keep_alive

    def load(self, workers: Collection[ModelWorker]) -> None:
        """Start loading these, whose facts must be known. Idle models make way until all fit."""
        with self._lock:
            if all(worker.in_memory for worker in workers):
                return
            others = [each for each in self._entries if each.worker.in_memory and each.worker not in workers]
            spare = self.free_bytes(workers) - sum(map(_needs, workers))
            if spare < 0 and any(each.uses for each in others):
                raise PoolFullError
            idle = [each.worker for each in others if not each.uses]
            while idle and sum(map(_needs, idle)) > spare:
                idle.pop(0).end(UnloadedError(_UNLOADED))
            for worker in workers:
                if not worker.in_memory:
                    worker.load(_needs(worker) + spare - sum(map(_needs, idle)))

    def free_bytes(self, workers: Collection[ModelWorker]) -> int:
        """For these, if every idle model made way."""
        with self._lock:
            loaded = [each for each in self._entries if each.worker.in_memory]
            busy = (each.worker for each in loaded if each.uses and each.worker not in workers)
            return available_memory() + sum(each.worker.memory.private for each in loaded) - sum(map(_needs, busy))

    def in_memory(self, options: ModelOptions, owner: str) -> bool:
        return any(each.worker.in_memory for each in self._of(owner, options))

    def used_since(self, client: Client, moment: float) -> bool:
        """`moment` is a reading of `time.monotonic`."""
        with self._lock:
            return any(each.uses[client] for each in self._all) or self._last_used.get(client, -math.inf) >= moment

    def unload(self, client: Client, unwanted: Callable[[ModelOptions], bool]) -> None:
        """Those of the client's models, but for any that another client is using at this moment."""
        with self._lock:
            for entry in self._entries:
                if client in entry.expiries and unwanted(entry.options):
                    del entry.expiries[client]
                    if entry.uses.keys() <= {client}:
                        entry.worker.end(UnloadedError(_UNLOADED))

    def close(self, reason: str = _UNLOADED) -> None:
        with self._lock:
            self._closed = reason
            for entry in self._entries:
                entry.worker.end(UnloadedError(reason))

    @property
    def _entries(self) -> list[_PooledModel]:
        return [each for each in self._all if not each.worker.ended.is_set()]

    def _of(self, owner: str, options: ModelOptions) -> list[_PooledModel]:
        return [each for each in self._entries if (each.owner, each.options) == (owner, options)]

    def _start(self, options: ModelOptions, client: Client, version: str) -> _PooledModel:
        _evict_below(client.max_loaded, [each for each in self._entries if each.expiries.keys() == {client}])
        _evict_below(MAX_LOADED, self._entries)
        entry = _PooledModel(client.owner, options, version, ModelWorker(options, client, self._threads))
        threading.Thread(target=self._expire, args=[entry], daemon=True).start()
        return entry

    def _expire(self, entry: _PooledModel) -> None:
        while not entry.worker.ended.wait(_EXPIRY_SECONDS):
            with self._lock:
                if not entry.uses and time.monotonic() >= max(entry.expiries.values(), default=0):
                    entry.worker.end(UnloadedError(_UNLOADED))


def _needs(worker: ModelWorker) -> int:
    """A batch's caches may take it past the estimate."""
    return max(worker.facts.result().needed_bytes, worker.memory.resident)


def _evict_below(limit: float, entries: list[_PooledModel]) -> None:
    idle, busy = [each for each in entries if not each.uses], sum(bool(each.uses) for each in entries)
    if busy >= limit:
        raise PoolFullError
    while busy + len(idle) >= limit:
        idle.pop(0).worker.end(UnloadedError(_UNLOADED))
