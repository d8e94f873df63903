"""The executor that runs a job's passes on Ray workers. Their loops, and all that those write, stay on the driver."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from torch import Tensor

from quantui.distributed.connection import connected
from quantui.distributed.options import ClusterOptions
from quantui.distributed.remote_method import RemoteMethod
from quantui.distributed.runner import RunnerConfig
from quantui.distributed.sources import SourceRef
from quantui.distributed.worker_group import WorkerGroup
from quantui.pipeline.executor import Executor, Losses, Step, WorkerLostError, in_batches
from quantui.pipeline.method import Rounding, Setting
from quantui.pipeline.sensitivity import Sensitivities
from quantui.pipeline.widths import measure_losses

_Result = TypeVar("_Result")


@contextmanager
def open_ray_executor(options: ClusterOptions) -> Iterator[Executor]:
    with connected(options):
        workers = WorkerGroup(options)
        try:
            workers.start()
            yield RayExecutor(workers)
        finally:
            workers.shutdown()


class RayExecutor(Executor):
    def __init__(self, workers: WorkerGroup) -> None:
        self._workers = workers

    def weigh(self, setting: Setting, measured: Tensor, sensitivities: Sensitivities, step: Step) -> None:
        def walk(move: str, inputs: Iterable[tuple[Any, ...]]) -> Iterator[Any]:
            return self._workers.map("walk", ((move, *each) for each in inputs))

        def attempt(step: Step) -> None:
            with self._workers.handling_losses("measuring sensitivity"):
                self._init_process_group(setting, measured.shape[1], len(measured))
                sensitivities.measure(setting.model, measured, setting.recipe.seed, step, walk)

        _despite_losses(attempt, step)

    def losses(
        self, trial: Setting, windows: Tensor, measured: Tensor, sensitivities: Sensitivities, step: Step
    ) -> Losses:
        def attempt(step: Step) -> Losses:
            method = self._remote(trial, windows, sensitivities, in_step=True)
            return measure_losses(method, measured, sensitivities, step)

        return _despite_losses(attempt, step)

    def method(self, setting: Setting, windows: Tensor, sensitivities: Sensitivities) -> Rounding:
        return self._remote(setting, windows, sensitivities, in_step=False)

    def _remote(self, setting: Setting, windows: Tensor, sensitivities: Sensitivities, in_step: bool) -> Rounding:
        if setting.recipe.method == "rtn":  # Of a size target, which needed the workers only for its gradients.
            return super().method(setting, windows, sensitivities)
        with self._workers.handling_losses("starting"):
            self._init_process_group(setting, windows.shape[1], len(in_batches(windows)))
            if idle := self._workers.idle:
                setting.warn(f"{idle} of the Ray workers got no calibration text. Raise the number of samples.")
            return RemoteMethod(setting, self._workers, windows, sensitivities, in_step)

    def _init_process_group(self, setting: Setting, length: int, max_world_size: int) -> None:
        source = SourceRef.of(setting.model.checkpoint.source)
        config = RunnerConfig(source, setting.recipe, dict(setting.schemes), length)
        self._workers.init_process_group(config, max_world_size, setting.warn)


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
