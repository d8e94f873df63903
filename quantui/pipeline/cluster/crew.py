"""The driver's hold on its workers: hiring them, giving them work, and making do when one is lost."""

import logging
import uuid
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray.exceptions import RayActorError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from quantui.errors import QuantUIError
from quantui.pipeline.cluster.desk import Brief
from quantui.pipeline.cluster.post import DisbandedError, Parcel
from quantui.pipeline.cluster.request import Request
from quantui.pipeline.cluster.seats import Seat, find_seats
from quantui.pipeline.cluster.sources import code_digest
from quantui.pipeline.cluster.worker import MAIL_THREADS, Worker
from quantui.pipeline.executor import WorkerLostError

logger = logging.getLogger(__name__)

START_SECONDS = 120
_LEAVE_SECONDS = 5
_MOST_LOSSES = 3
_CALLS_AHEAD = 8
_Actor: Any = ray.remote(concurrency_groups=MAIL_THREADS)(Worker)


class Crew:
    def __init__(self, request: Request) -> None:
        self._request = request
        self._code = code_digest()
        self._hired: dict[Seat, Any] = {}
        self._starting: dict[Seat, Any] = {}
        """The first call to each worker that has yet to answer it."""
        self._losses = Counter[str]()
        self._heard = 0
        self.team: list[Seat] = []

    @property
    def on_gpus(self) -> bool:
        return any(seat.gpu for seat in self._hired)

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
        self.team, self._heard = list(self._hired)[:most], 0
        members = [self._hired[seat] for seat in self.team]
        logger.info("Ray workers: %d, on %s", len(members), ", ".join(sorted({seat.host for seat in self.team})))
        name = uuid.uuid4().hex
        calls = [member.join.remote(name, rank, members, brief) for rank, member in enumerate(members)]
        for call, seat in zip(calls, self.team, strict=True):
            _answer(call, seat)

    def run(self, task: str, *arguments: object) -> Iterator[tuple[str, Any]]:
        """Every member does the task. Yields the team's news as it comes, and last the members' results."""
        parcel, speaker = ray.put(Parcel.of(arguments)), self._hired[self.team[0]]
        calls = {self._hired[seat].work.remote(task, parcel, True): seat for seat in self.team}
        waiting, news = list(calls), [speaker.news.remote(self._heard)]
        while waiting or news:
            (ready,), _ = ray.wait([*waiting, *news], num_returns=1)
            if ready in calls:
                _answer(ready, calls[ready])
                waiting.remove(ready)
                continue
            kind, content = _answer(news.pop(), self.team[0]).open()
            self._heard += 1
            if kind != "done":
                news.append(speaker.news.remote(self._heard))
                yield kind, content
        yield "results", [_answer(call, seat).open() for call, seat in calls.items()]

    def ask(self, task: str, orders: Iterable[tuple[int, tuple[object, ...]]]) -> Iterator[Any]:
        """Each order is a rank, and the arguments of a task that it does alone. Only a few are under way at once."""
        calls: deque[tuple[Any, Seat]] = deque()
        for rank, arguments in orders:
            seat = self.team[rank]
            calls.append((self._hired[seat].work.remote(task, Parcel.of(arguments), False), seat))
            if len(calls) > _CALLS_AHEAD:
                yield _answer(*calls.popleft()).open()
        while calls:
            yield _answer(*calls.popleft()).open()

    @contextmanager
    def watching(self, doing: str) -> Iterator[None]:
        """If a worker is lost meanwhile, this stops the others and raises `WorkerLostError`."""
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
            self._disband()
            raise

    def dismiss(self) -> None:
        seated = [worker for seat, worker in self._hired.items() if seat not in self._starting]
        leaving = [worker.leave.remote() for worker in seated]
        try:
            _await_all(leaving, _LEAVE_SECONDS)
        finally:
            for seat in list(self._hired):
                self._drop(seat)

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

    def _disband(self) -> None:
        """Those that still answer are kept, which saves starting them again."""
        seated = {seat: worker for seat, worker in self._hired.items() if seat not in self._starting}
        _await_all([worker.disband.remote() for worker in seated.values()], START_SECONDS)
        for seat, call in [(seat, worker.idle.remote()) for seat, worker in seated.items()]:
            try:
                ray.get(call, timeout=START_SECONDS)
            except RayError:
                self._drop(seat)

    def _drop(self, seat: Seat) -> None:
        self._starting.pop(seat, None)
        ray.kill(self._hired.pop(seat))


def _await_all(calls: list[Any], seconds: float) -> list[Any]:
    return ray.wait(calls, num_returns=len(calls), timeout=seconds)[0] if calls else []


def _answer(call: Any, seat: Seat) -> Any:
    try:
        return ray.get(call)
    except RayTaskError as error:
        if isinstance(error.cause, QuantUIError):
            raise QuantUIError(f"On the worker at {seat.host}: {error.cause}") from error
        if isinstance(error.cause, RayError | DisbandedError):
            raise WorkerLostError(f"one on {seat.host} cannot reach another") from error
        raise
    except RayError as error:
        if isinstance(error, RayActorError) and error.actor_init_failed:
            raise QuantUIError(
                f"A worker cannot start on {seat.host} ({str(error).strip().splitlines()[-1]}). "
                'Install "quantui-app[ray]" there, in the Python that runs `ray start`.'
            ) from error
        raise WorkerLostError(f"{type(error).__name__} on {seat.host}") from error
