"""The executor that hands a job's passes to a crew. Their loops, and all that those write, stay on the driver."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from torch import Tensor

from quantui.distributed.connection import connected
from quantui.distributed.crew import Crew
from quantui.distributed.desk import Brief
from quantui.distributed.relay import Relay
from quantui.distributed.request import Request
from quantui.distributed.sources import Whereabouts
from quantui.pipeline.executor import Executor, Losses, Step, WorkerLostError, in_batches
from quantui.pipeline.method import Rounding, Setting
from quantui.pipeline.sensitivity import Sensitivities
from quantui.pipeline.widths import measure_losses

_Result = TypeVar("_Result")


@contextmanager
def open_cluster(request: Request) -> Iterator[Executor]:
    with connected(request):
        crew = Crew(request)
        try:
            crew.hire()
            yield ClusterExecutor(crew)
        finally:
            crew.dismiss()


class ClusterExecutor(Executor):
    def __init__(self, crew: Crew) -> None:
        self._crew = crew

    def weigh(self, setting: Setting, measured: Tensor, sensitivities: Sensitivities, step: Step) -> None:
        def walk(move: str, orders: Iterable[tuple[Any, ...]]) -> Iterator[Any]:
            return self._crew.deal("walk", ((move, *order) for order in orders))

        def attempt(step: Step) -> None:
            with self._crew.watching("measuring sensitivity"):
                self._form(setting, measured.shape[1], len(measured))
                sensitivities.measure(setting.model, measured, setting.recipe.seed, step, walk)

        _despite_losses(attempt, step)

    def losses(
        self, trial: Setting, windows: Tensor, measured: Tensor, sensitivities: Sensitivities, step: Step
    ) -> Losses:
        def attempt(step: Step) -> Losses:
            relay = self._relay(trial, windows, sensitivities, in_step=True)
            return measure_losses(relay, measured, sensitivities, step)

        return _despite_losses(attempt, step)

    def method(self, setting: Setting, windows: Tensor, sensitivities: Sensitivities) -> Rounding:
        return self._relay(setting, windows, sensitivities, in_step=False)

    def _relay(self, setting: Setting, windows: Tensor, sensitivities: Sensitivities, in_step: bool) -> Rounding:
        if setting.recipe.method == "rtn":  # Of a size target, which needed the workers only for its gradients.
            return super().method(setting, windows, sensitivities)
        with self._crew.watching("starting"):
            self._form(setting, windows.shape[1], len(in_batches(windows)))
            if idle := self._crew.idle:
                setting.warn(f"{idle} of the Ray workers got no calibration text. Raise the number of samples.")
            return Relay(setting, self._crew, windows, sensitivities, in_step)

    def _form(self, setting: Setting, length: int, most: int) -> None:
        source = Whereabouts.of(setting.model.checkpoint.source)
        self._crew.form(Brief(source, setting.recipe, dict(setting.schemes), length), most, setting.warn)


def _despite_losses(attempt: Callable[[Step], _Result], step: Step) -> _Result:
    """Each attempt goes on from its files, and counts the steps that it skips. Only new ones are reported."""
    done = reported = 0

    def count() -> None:
        nonlocal done, reported
        done += 1
        if done > reported:
            reported = done
            step()

    while True:
        done = 0
        with suppress(WorkerLostError):
            return attempt(count)
