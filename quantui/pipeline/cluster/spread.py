"""The executor that hands a job's passes to a crew. The block loop, and all that it writes, stay on the driver."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from torch import Tensor

from quantui.activations import Store
from quantui.families.streamed import StreamedModel
from quantui.pipeline.cluster.connection import connected
from quantui.pipeline.cluster.crew import Crew
from quantui.pipeline.cluster.desk import Brief
from quantui.pipeline.cluster.post import CPU
from quantui.pipeline.cluster.relay import Relay
from quantui.pipeline.cluster.request import Request
from quantui.pipeline.cluster.sources import Whereabouts
from quantui.pipeline.executor import Executor, Losses, Step, WorkerLostError, in_batches
from quantui.pipeline.method import Rounding, Setting
from quantui.pipeline.sensitivity import Sensitivities
from quantui.planning.footprint import windows_per_batch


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
        self._team_has_gradients = False

    def weigh(self, setting: Setting, measured: Tensor, sensitivities: Sensitivities, step: Step) -> None:
        if len(measured) == 1 and not sensitivities.keep_gradients and not self._crew.on_gpus:
            # One window cannot be shared out, and here it is done while the workers start.
            model = StreamedModel(setting.model.checkpoint, measured.shape[1], setting.model.device)
            super().weigh(replace(setting, model=model), measured, sensitivities, step)
            return
        # The team that finds the gradients goes on to use them, on all the batches.
        batches = -(-setting.recipe.samples // windows_per_batch(measured.shape[1]))
        most, steps = batches if sensitivities.keep_gradients else len(measured), _Steps(step)
        while True:
            with suppress(WorkerLostError), self._crew.watching("measuring sensitivity"):
                self._weigh(setting, measured, sensitivities, most, steps)
                return

    def losses(
        self, trial: Setting, windows: Tensor, measured: Tensor, sensitivities: Sensitivities, step: Step
    ) -> Losses:
        batches, steps = len(in_batches(windows)), _Steps(step)
        while True:
            with suppress(WorkerLostError), self._crew.watching("choosing widths"):
                if not self._team_has_gradients or len(self._crew.team) > batches:
                    self._weigh(trial, measured, sensitivities, batches, _Steps(lambda: None))
                self._team_has_gradients = False
                total = Counter[tuple[str, ...]]()
                for part in steps.follow(self._crew.run("losses", trial.recipe, windows, measured)):
                    total.update(part)
                return dict(total)

    def method(self, setting: Setting, windows: Tensor, sensitivities: Sensitivities) -> Rounding:
        if setting.recipe.method == "rtn":
            return super().method(setting, windows, sensitivities)
        if setting.model.device != CPU:  # The GPUs are the workers'.
            model = StreamedModel(setting.model.checkpoint, windows.shape[1], CPU)
            setting = replace(setting, model=model, store=Store(setting.store.folder, 0, CPU))
        batches = len(in_batches(windows))
        with self._crew.watching("starting"):
            self._form(setting, windows.shape[1], batches)
            streams = _Steps(lambda: None).follow(self._crew.run("begin", windows))[0]
        if self._crew.idle:
            setting.warn(f"{self._crew.idle} of the Ray workers got no calibration text. Raise the number of samples.")
        return Relay(setting, self._crew, sensitivities, streams, batches)

    def _weigh(
        self, setting: Setting, measured: Tensor, sensitivities: Sensitivities, most: int, steps: "_Steps"
    ) -> None:
        self._form(setting, measured.shape[1], most)
        steps.follow(self._crew.run("weigh", measured, sensitivities.keep_gradients))
        orders = ((0, (index,)) for index in range(setting.model.architecture.blocks))
        for files in self._crew.ask("sensitivity_files", orders):
            sensitivities.import_block(files)
        self._team_has_gradients = sensitivities.keep_gradients

    def _form(self, setting: Setting, length: int, most: int) -> None:
        source = Whereabouts.of(setting.model.checkpoint.source)
        self._crew.form(Brief(source, setting.recipe, dict(setting.schemes), length), most, setting.warn)


class _Steps:
    """Reports each step of a stage once, however often the stage starts over."""

    def __init__(self, step: Step) -> None:
        self._step = step
        self._reported = 0

    def follow(self, news: Iterator[tuple[str, Any]]) -> list[Any]:
        """Returns each member's result."""
        done = 0
        for kind, content in news:
            if kind == "results":
                return content
            done += kind == "step"
            if done > self._reported:
                self._reported = done
                self._step()
        raise AssertionError("A task ended without results.")
