"""The driver's hold on its workers: hiring them, giving them work, and noticing when one is lost."""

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
from quantui.distributed.desk import Brief
from quantui.distributed.post import Parcel
from quantui.distributed.request import Request
from quantui.distributed.seats import Seat, find_seats
from quantui.distributed.sources import code_digest
from quantui.distributed.worker import MAIL_THREADS, Worker
from quantui.pipeline.executor import WorkerLostError

logger = logging.getLogger(__name__)

START_SECONDS = 300
_LEAVE_SECONDS = 5
_MOST_LOSSES = 3
_CALLS_AHEAD = 2
"""For each member."""
_Actor: Any = ray.remote(concurrency_groups=MAIL_THREADS)(Worker)  # type: ignore[call-overload]


class Crew:
    def __init__(self, request: Request) -> None:
        self._request = request
        self._code = code_digest()
        self._hired: dict[Seat, Any] = {}
        self._starting: dict[Seat, Any] = {}
        """The first call to each worker that has yet to answer it."""
        self._losses = Counter[str]()
        self.team: list[Seat] = []

    @property
    def idle(self) -> int:
        return len(self._hired) - len(self.team)

    def hire(self) -> None:
        """Fill every empty seat, without waiting."""
        for seat in find_seats(ray.nodes(), self._request):
            if seat not in self._hired:
                place = NodeAffinitySchedulingStrategy(seat.node, soft=False)
                worker = _Actor.options(num_cpus=seat.cores, num_gpus=int(seat.gpu), scheduling_strategy=place).remote()
                self._hired[seat] = worker
                self._starting[seat] = worker.sit.remote(seat, self._request, self._code)

    def form(self, brief: Brief, most: int, warn: Callable[[str], None]) -> None:
        """Make a new team of whoever is alive."""
        self.hire()
        self._await_starts(warn)
        self.team = list(self._hired)[:most]
        members = [self._hired[seat] for seat in self.team]
        logger.info("Ray workers: %d, on %s", len(members), ", ".join(sorted({seat.host for seat in self.team})))
        joins = {self._hired[seat].join.remote(rank, members, brief): seat for rank, seat in enumerate(self.team)}
        for call, seat in _as_they_come(joins):
            _answer(call, seat)

    def stream(self, task: str, *arguments: object) -> Iterator[Any]:
        """What the members yield from a task of their `Desk`. It starts when their earlier tasks end."""
        return _opened(self._give_all(task, arguments))

    def collect(self, task: str, *arguments: object) -> Iterator[Any]:
        """The same, but it returns only when all of that is in this machine's object store."""
        results = deque(self._give_all(task, arguments))
        return _opened(results.popleft() for _ in range(len(results)))

    def deal(self, task: str, orders: Iterable[tuple[object, ...]]) -> Iterator[Any]:
        """The members take the orders in turn, each alone. Only a few are under way at once."""
        calls: deque[tuple[Any, Seat]] = deque()
        for seat, arguments in zip(itertools.cycle(self.team), orders):
            calls.append((self._hired[seat].work.remote(task, Parcel.of(arguments)), seat))
            if len(calls) >= _CALLS_AHEAD * len(self.team):
                yield _answer(*calls.popleft()).open()
        while calls:
            yield _answer(*calls.popleft()).open()

    @contextmanager
    def watching(self, doing: str) -> Iterator[None]:
        """If a worker is lost meanwhile, this dismisses the others, which may wait for it, and says so by raising."""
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
            self.dismiss()
            raise

    def dismiss(self) -> None:
        seated = [worker for seat, worker in self._hired.items() if seat not in self._starting]
        leaving = [worker.leave.remote() for worker in seated]
        try:
            _await_all(leaving, _LEAVE_SECONDS)
        finally:
            for seat in list(self._hired):
                self._drop(seat)

    def _give_all(self, task: str, arguments: tuple[object, ...]) -> Iterator[tuple[Any, Seat]]:
        parcel = ray.put(Parcel.of(arguments))
        return _as_they_come({self._hired[seat].stream.remote(task, parcel): seat for seat in self.team})

    def _await_starts(self, warn: Callable[[str], None]) -> None:
        started = _await_all(list(self._starting.values()), START_SECONDS)
        for seat, call in list(self._starting.items()):
            if call not in started:
                warn(f"A worker on {seat.host} is left out, since it did not start within {START_SECONDS} seconds.")
                self._drop(seat)
                continue
            try:
                _answer(call, seat)
                del self._starting[seat]
            except WorkerLostError as error:  # Ray takes some seconds to notice that a machine is gone.
                logger.warning("A Ray worker is left out (%s).", error)
                self._drop(seat)
        if not self._hired:
            raise QuantUIError("No Ray worker could start. See with `ray status` whether other work fills the cluster.")

    def _drop(self, seat: Seat) -> None:
        self._starting.pop(seat, None)
        ray.kill(self._hired.pop(seat))


def _await_all(calls: list[Any], seconds: float) -> list[Any]:
    return ray.wait(calls, num_returns=len(calls), timeout=seconds)[0] if calls else []


def _as_they_come(calls: dict[Any, Seat]) -> Iterator[tuple[Any, Seat]]:
    """Not in turn, since a member that waits for a lost one would never answer."""
    while calls:
        (ready,), _ = ray.wait(list(calls), num_returns=1)
        if not isinstance(ready, ray.ObjectRefGenerator):
            yield ready, calls.pop(ready)
        elif (result := next(ready, None)) is not None:
            yield result, calls[ready]
        else:
            del calls[ready]


def _opened(results: Iterable[tuple[Any, Seat]]) -> Iterator[Any]:
    return (_answer(result, seat).open() for result, seat in results)


def _answer(call: Any, seat: Seat) -> Any:
    try:
        return ray.get(call)
    except RayTaskError as error:
        if isinstance(error.cause, QuantUIError):
            raise QuantUIError(f"On the worker at {seat.host}: {error.cause}") from error
        if isinstance(error.cause, RayError):
            raise WorkerLostError(f"one on {seat.host} cannot reach another") from error
        raise
    except RayError as error:
        if isinstance(error, RayActorError) and error.actor_init_failed:
            raise QuantUIError(
                f"A worker cannot start on {seat.host} ({str(error).strip().splitlines()[-1]}). "
                "Install QuantUI there, in the Python that runs `ray start`."
            ) from error
        raise WorkerLostError(f"{type(error).__name__} on {seat.host}") from error
