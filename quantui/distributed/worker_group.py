"""The driver's handle on its workers: it starts them, calls them, and notices when one is lost."""

import itertools
import logging
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray.exceptions import RayActorError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from quantui.core.errors import QuantUIError
from quantui.distributed.options import ClusterOptions
from quantui.distributed.resources import WorkerResources, allocate_workers
from quantui.distributed.runner import RunnerConfig
from quantui.distributed.serialization import Payload
from quantui.distributed.sources import code_digest
from quantui.distributed.worker import CONCURRENCY_GROUPS, RayWorker
from quantui.pipeline.executor import WorkerLostError

logger = logging.getLogger(__name__)

START_SECONDS = 300
_CLEAN_UP_SECONDS = 5
_MOST_LOSSES = 3
_CALLS_AHEAD = 2
"""For each rank."""
_Actor: Any = ray.remote(concurrency_groups=CONCURRENCY_GROUPS)(RayWorker)  # type: ignore[call-overload]


class WorkerGroup:
    def __init__(self, options: ClusterOptions) -> None:
        self._options = options
        self._code = code_digest()
        self._actors: dict[WorkerResources, Any] = {}
        self._starting: dict[WorkerResources, Any] = {}
        """The first call to each worker that has yet to answer it."""
        self._losses = Counter[str]()
        self._ranks: list[WorkerResources] = []
        """The workers that are in the process group, by rank."""

    @property
    def idle(self) -> int:
        return len(self._actors) - len(self._ranks)

    def start(self) -> None:
        """Start every worker that the cluster has room for, without waiting."""
        for worker in allocate_workers(ray.nodes(), self._options):
            if worker not in self._actors:
                place = NodeAffinitySchedulingStrategy(worker.node, soft=False)
                actor = _Actor.options(num_cpus=worker.cores, num_gpus=int(worker.gpu), scheduling_strategy=place)
                self._actors[worker] = actor.remote()
                self._starting[worker] = self._actors[worker].start.remote(worker, self._options, self._code)

    def init_process_group(self, config: RunnerConfig, max_world_size: int, warn: Callable[[str], None]) -> None:
        """Give new ranks to the workers that are alive."""
        self.start()
        self._await_starts(warn)
        self._ranks = list(self._actors)[:max_world_size]
        peers = [self._actors[worker] for worker in self._ranks]
        logger.info("Ray workers: %d, on %s", len(peers), ", ".join(sorted({worker.host for worker in self._ranks})))
        joins = {
            peer.init_process_group.remote(rank, peers, config): self._ranks[rank] for rank, peer in enumerate(peers)
        }
        for call, worker in _as_completed(joins):
            _get(call, worker)

    def stream(self, task: str, *arguments: object) -> Iterator[Any]:
        """What all ranks yield from a method of their `MethodRunner`. It starts when their earlier calls end."""
        return _loaded(self._call_all(task, arguments))

    def collect(self, task: str, *arguments: object) -> Iterator[Any]:
        """The same, but it returns only when all of that is in this machine's object store."""
        results = deque(self._call_all(task, arguments))
        return _loaded(results.popleft() for _ in range(len(results)))

    def map(self, task: str, inputs: Iterable[tuple[object, ...]]) -> Iterator[Any]:
        """Calls the ranks in turn, each with one tuple of arguments. Only a few are under way at once."""
        calls: deque[tuple[Any, WorkerResources]] = deque()
        for worker, arguments in zip(itertools.cycle(self._ranks), inputs):
            calls.append((self._actors[worker].call.remote(task, Payload.of(arguments)), worker))
            if len(calls) >= _CALLS_AHEAD * len(self._ranks):
                yield _get(*calls.popleft()).load()
        while calls:
            yield _get(*calls.popleft()).load()

    @contextmanager
    def handling_losses(self, doing: str) -> Iterator[None]:
        """If a worker is lost meanwhile, this stops the others, which may wait for it, and says so by raising."""
        try:
            yield
        except WorkerLostError as error:
            self._losses[doing] += 1
            if self._losses[doing] >= _MOST_LOSSES:
                raise QuantUIError(
                    f"Ray workers were lost {_MOST_LOSSES} times while {doing} ({error}). They may be out of memory: "
                    "set a lower memory limit, and run the job again to resume it."
                ) from error
            logger.warning("A Ray worker was lost while %s, so that starts again (%s).", doing, error)
            self.shutdown()
            raise

    def shutdown(self) -> None:
        cleaning = [actor.clean_up.remote() for worker, actor in self._actors.items() if worker not in self._starting]
        try:
            _await_all(cleaning, _CLEAN_UP_SECONDS)
        finally:
            for worker in list(self._actors):
                self._kill(worker)

    def _call_all(self, task: str, arguments: tuple[object, ...]) -> Iterator[tuple[Any, WorkerResources]]:
        payload = ray.put(Payload.of(arguments))
        return _as_completed({self._actors[worker].stream.remote(task, payload): worker for worker in self._ranks})

    def _await_starts(self, warn: Callable[[str], None]) -> None:
        started = _await_all(list(self._starting.values()), START_SECONDS)
        for worker, call in list(self._starting.items()):
            if call not in started:
                warn(f"A worker on {worker.host} is left out, since it did not start within {START_SECONDS} seconds.")
                self._kill(worker)
                continue
            try:
                _get(call, worker)
                del self._starting[worker]
            except WorkerLostError as error:  # Ray takes some seconds to notice that a machine is gone.
                logger.warning("A Ray worker is left out (%s).", error)
                self._kill(worker)
        if not self._actors:
            raise QuantUIError("No Ray worker could start. See with `ray status` whether other work fills the cluster.")

    def _kill(self, worker: WorkerResources) -> None:
        self._starting.pop(worker, None)
        ray.kill(self._actors.pop(worker))


def _await_all(calls: list[Any], seconds: float) -> list[Any]:
    return ray.wait(calls, num_returns=len(calls), timeout=seconds)[0] if calls else []


def _as_completed(calls: dict[Any, WorkerResources]) -> Iterator[tuple[Any, WorkerResources]]:
    """Not in turn, since a rank that waits for a lost one would never answer."""
    while calls:
        (ready,), _ = ray.wait(list(calls), num_returns=1)
        if not isinstance(ready, ray.ObjectRefGenerator):
            yield ready, calls.pop(ready)
        elif (result := next(ready, None)) is not None:
            yield result, calls[ready]
        else:
            del calls[ready]


def _loaded(results: Iterable[tuple[Any, WorkerResources]]) -> Iterator[Any]:
    return (_get(result, worker).load() for result, worker in results)


def _get(call: Any, worker: WorkerResources) -> Any:
    try:
        return ray.get(call)
    except RayTaskError as error:
        if isinstance(error.cause, QuantUIError):
            raise QuantUIError(f"On the worker at {worker.host}: {error.cause}") from error
        if isinstance(error.cause, RayError):
            raise WorkerLostError(f"one on {worker.host} cannot reach another") from error
        raise
    except RayError as error:
        if isinstance(error, RayActorError) and error.actor_init_failed:
            raise QuantUIError(
                f"A worker cannot start on {worker.host} ({str(error).strip().splitlines()[-1]}). "
                "Install QuantUI there, in the Python that runs `ray start`."
            ) from error
        raise WorkerLostError(f"{type(error).__name__} on {worker.host}") from error
