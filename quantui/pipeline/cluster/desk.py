"""A worker's part of a job: the ordinary passes and methods, on its share of the calibration text."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from quantui.activations import Store
from quantui.checkpoint.reader import Checkpoint
from quantui.families.streamed import LoadedBranch, StreamedModel
from quantui.hardware.memory import Budget
from quantui.pipeline.choice import choose_method
from quantui.pipeline.cluster.sources import Whereabouts
from quantui.pipeline.executor import Losses, in_batches
from quantui.pipeline.method import Rounding, Setting
from quantui.pipeline.sensitivity import Sensitivities, own_windows
from quantui.pipeline.team import Team
from quantui.pipeline.widths import measure_losses
from quantui.planning.footprint import job_footprint
from quantui.recipe import Recipe
from quantui.scheme import Scheme

Tell = Callable[[str, object], None]
"""Passes news of some kind to the driver, if this member is the one that speaks for the team."""


@dataclass(frozen=True)
class Brief:
    source: Whereabouts
    recipe: Recipe
    schemes: Mapping[str, Scheme]
    length: int


class Desk:
    def __init__(self, brief: Brief, team: Team, tell: Tell, folder: Path, device: torch.device, room: Budget) -> None:
        """`room` is all the memory that this worker may use."""
        self._brief, self._team, self._tell = brief, team, tell
        self._model = StreamedModel(Checkpoint(brief.source.find()), brief.length, device)
        on_gpu = device.type != "cpu"
        needs = job_footprint(self._model.architecture, brief.recipe, report=False, on_gpu=on_gpu)
        ram, vram = room.ram_bytes - needs.base - (0 if on_gpu else needs.working), room.vram_bytes - needs.working
        self._new_store = partial(Store, folder, Budget(max(0, ram), max(0, vram)), device)
        self._sensitivities = Sensitivities(folder, device, keep_gradients=False)
        self._method: Rounding | None = None
        self._step = partial(tell, "step", None)

    def weigh(self, measured: Tensor, keep_gradients: bool) -> None:
        self._sensitivities.keep_gradients = keep_gradients
        self._sensitivities.measure(self._model, measured, self._brief.recipe.seed, self._step, self._team)

    def sensitivity_files(self, index: int) -> dict[str, bytes]:
        return self._sensitivities.export_block(index)

    def losses(self, trial: Recipe, windows: Tensor, measured: Tensor) -> Losses:
        """This member's part of the team's mean."""
        own = measured[list(own_windows(self._team, len(measured)))]
        method = self._make_method(trial, windows, lambda message: None)
        share = len(self._team.share(range(len(measured)))) / len(measured)
        losses = measure_losses(method, own, self._sensitivities, self._step)
        return {linears: loss * share for linears, loss in losses.items()}

    def begin(self, windows: Tensor) -> list[str]:
        """Returns the names of the method's streams."""
        self._method = self._make_method(self._brief.recipe, windows, partial(self._tell, "warning"))
        return list(self._method.streams)

    def quantize(self, index: int, sensitivity_files: Mapping[str, bytes]) -> None:
        self._sensitivities.import_block(sensitivity_files)
        for layout in self._model.layouts(index):
            self._quantize_branch(index, self._model.branch(index, layout))

    def _quantize_branch(self, index: int, branch: LoadedBranch) -> None:
        assert self._method
        rounded = set[str]()
        for stage in self._method.quantize(index, branch):
            self._tell("stage", stage)
            rounded |= {f"{name}.weight" for name in stage}
        self._tell("floats", {name: tensor for name, tensor in branch.parameters().items() if name not in rounded})

    def read_batch(self, stream: str, number: int) -> Tensor:
        """`number` counts the whole team's batches."""
        assert self._method
        return self._method.with_room(partial(self._method.streams[stream].__getitem__, number // self._team.size))

    def write_batch(self, stream: str, number: int, batch: Tensor) -> None:
        assert self._method
        placed = self._method.with_room(partial(batch.to, self._model.device))
        self._method.streams[stream][number // self._team.size] = placed

    def _make_method(self, recipe: Recipe, windows: Tensor, warn: Callable[[str], None]) -> Rounding:
        setting = Setting(self._model, recipe, self._brief.schemes, self._new_store(), warn, self._team)
        return choose_method(setting, self._team.share(in_batches(windows)), self._sensitivities)
