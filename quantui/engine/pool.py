"""The loaded models of every front end, the memory that they take, and which must make way."""

import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from quantui.core.errors import QuantUIError
from quantui.engine.context import affordable
from quantui.engine.reply import DEFAULT_CONTEXT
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
    version: str
    worker: ModelWorker
    uses: Counter[Client] = field(default_factory=Counter)
    """Those under way."""
    claims: dict[tuple[Client, ModelOptions], float] = field(default_factory=dict)
    """Who asked for it and how, and until when they want it kept."""

    @property
    def claimants(self) -> set[Client]:
        return {client for (client, _), expiry in self.claims.items() if expiry > time.monotonic()}

    def unload(self) -> None:
        self.worker.end(UnloadedError(_UNLOADED))


class ModelPool:
    def __init__(self, threads: int | None = None) -> None:
        self._threads, self._lock = threads, threading.RLock()
        self._all: list[_PooledModel] = []
        """The least recently used first."""
        self._last_used: dict[str, float] = {}
        """By the client's name, since a client holds its owner's token."""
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
            entry.claims[client, options] = math.inf
        try:
            yield entry.worker
        finally:
            with self._lock:
                entry.uses -= Counter([client])
                self._last_used[client.name] = time.monotonic()
                if (client, options) in entry.claims:
                    entry.claims[client, options] = time.monotonic() + client.keep_alive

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
            waiting = [worker for worker in workers if not worker.in_memory]
            for worker in waiting:
                beside = sum(_needs(each) for each in waiting if each is not worker)
                worker.load(_needs(worker) + spare - sum(map(_needs, idle)), beside)

    def free_bytes(self, workers: Collection[ModelWorker]) -> int:
        """For these, if every idle model made way."""
        with self._lock:
            loaded = [each for each in self._entries if each.worker.in_memory or each.worker in workers]
            busy = (each.worker for each in loaded if each.uses and each.worker not in workers)
            return available_memory() + sum(each.worker.memory.private for each in loaded) - sum(map(_needs, busy))

    def affordable_context(self, workers: Collection[ModelWorker], sequences: int = 1) -> int:
        """What so many sequences of each of these loaded workers could all fill, with the memory that is free now.

        A cache takes memory only as it fills, so each worker may have been loaded for more than they can share.
        """
        spare = available_memory() + sum(each.memory.private - each.facts.result().needed_bytes for each in workers)
        token_bytes = sum(each.loaded.result().token_bytes for each in workers)
        return affordable(spare - round((sequences - 1) * DEFAULT_CONTEXT * token_bytes), sequences * token_bytes)

    def in_memory(self, options: ModelOptions, owner: str) -> bool:
        return any(each.worker.in_memory for each in self._of(owner, options))

    def used_since(self, client: Client, moment: float) -> bool:
        """`moment` is a reading of `time.monotonic`."""
        with self._lock:
            using = any(each.uses[client] for each in self._all)
            return using or self._last_used.get(client.name, -math.inf) >= moment

    def unload(self, client: Client, unwanted: Callable[[ModelOptions], bool]) -> None:
        """Those of the client's models, but for any that another client is using or wants kept."""
        with self._lock:
            for entry in self._entries:
                for claim in [claim for claim in entry.claims if claim[0] == client and unwanted(claim[1])]:
                    del entry.claims[claim]
                    if entry.uses.keys() <= {client} and not entry.claimants:
                        entry.unload()

    def close(self, reason: str = _UNLOADED) -> None:
        with self._lock:
            self._closed = reason
            for entry in self._entries:
                entry.worker.end(UnloadedError(reason))

    @property
    def _entries(self) -> list[_PooledModel]:
        return [each for each in self._all if not each.worker.ended.is_set()]

    def _of(self, owner: str, options: ModelOptions) -> list[_PooledModel]:
        """Those that can serve, with any that was started for these very options first."""
        serving = (each for each in self._entries if each.owner == owner and each.worker.serves(options))
        return sorted(serving, key=lambda each: each.worker.options != options)

    def _start(self, options: ModelOptions, client: Client, version: str) -> _PooledModel:
        for outdated in self._of(client.owner, options):
            if not outdated.uses:
                outdated.unload()
        _evict_below(client.max_loaded, [each for each in self._entries if each.claimants <= {client}])
        _evict_below(MAX_LOADED, self._entries)
        entry = _PooledModel(client.owner, version, ModelWorker(options, client, self._threads))
        threading.Thread(target=self._expire, args=[entry], daemon=True).start()
        return entry

    def _expire(self, entry: _PooledModel) -> None:
        while not entry.worker.ended.wait(_EXPIRY_SECONDS):
            with self._lock:
                if not entry.uses and not entry.claimants:
                    entry.unload()


def _needs(worker: ModelWorker) -> int:
    """A batch's caches may take it past the estimate."""
    return max(worker.facts.result().needed_bytes, worker.memory.resident)


def _evict_below(limit: float, entries: list[_PooledModel]) -> None:
    idle, busy = [each for each in entries if not each.uses], sum(bool(each.uses) for each in entries)
    if busy >= limit:
        raise PoolFullError
    while busy + len(idle) >= limit:
        idle.pop(0).unload()
