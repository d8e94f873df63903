"""The executor that runs a job's passes on Ray workers. Their loops, and all that those write, stay on the driver."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from torch import Tensor

from quantui.distributed.connection import connected
from quantui.distributed.options import ClusterOptions
from quantui.distributed.remote_quantizer import RemoteQuantizer
from quantui.distributed.runner import RunnerConfig
from quantui.distributed.sources import SourceRef
from quantui.distributed.worker_group import WorkerGroup
from quantui.methods.quantizer import Quantizer
from quantui.methods.registry import METHODS
from quantui.pipeline.executor import Executor, JobContext, Step, WorkerLostError, in_batches
from quantui.pipeline.sensitivity import Sensitivities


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

    def measure_sensitivity(self, job: JobContext, measured: Tensor, sensitivities: Sensitivities, step: Step) -> None:
        def on_workers(method: str, inputs: Iterable[tuple[Any, ...]]) -> Iterator[Any]:
            return self._workers.map("backward_pass", ((method, *each) for each in inputs))

        def attempt(step: Step) -> None:
            with self._workers.handling_losses("measuring sensitivity"):
                self._init_process_group(job, len(measured))
                sensitivities.measure(measured, job.recipe, step, on_workers)

        _despite_losses(attempt, step)

    def quantizer(self, job: JobContext, windows: Tensor, sensitivities: Sensitivities) -> Quantizer:
        if not METHODS[job.recipe.method].calibrates:  # A size target needed the workers only for its gradients.
            return super().quantizer(job, windows, sensitivities)
        with self._workers.handling_losses("starting"):
            self._init_process_group(job, len(in_batches(windows)))
            if idle := self._workers.idle:
                job.warn(f"{idle} of the Ray workers got no calibration text. Raise the number of samples.")
            return RemoteQuantizer(job, self._workers, windows, sensitivities)

    def _init_process_group(self, job: JobContext, max_world_size: int) -> None:
        source = SourceRef.of(job.model.checkpoint.source)
        config = RunnerConfig(source, job.recipe, dict(job.schemes), job.model.pictures)
        self._workers.init_process_group(config, max_world_size, job.warn)


def _despite_losses(attempt: Callable[[Step], None], step: Step) -> None:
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
