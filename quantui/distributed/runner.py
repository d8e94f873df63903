"""A worker's part of a job: the ordinary method, on its share of the calibration text."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantui.calibration.activations import Store
from quantui.core.process_group import ProcessGroup
from quantui.core.scheme import Scheme
from quantui.distributed.sources import SourceRef
from quantui.formats.reader import Checkpoint
from quantui.hardware.memory import Budget
from quantui.methods.quantizer import Quantized, Quantizer
from quantui.methods.recipe import Recipe
from quantui.models.picture_table import EmbeddedPictures
from quantui.models.streamed import StreamedModel
from quantui.pipeline.backward import BackwardPass
from quantui.pipeline.executor import Executor, JobContext
from quantui.pipeline.sensitivity import Sensitivities
from quantui.planning.footprint import job_footprint


@dataclass(frozen=True)
class RunnerConfig:
    source: SourceRef
    recipe: Recipe
    schemes: Mapping[str, Scheme]
    pictures: EmbeddedPictures | None = None


class SetOutput(NamedTuple):
    """What has become of a sublayer once a set of its linears, or an expert, is rounded."""

    rounded: Quantized
    floats: dict[str, Tensor]
    warnings: list[str]


class MethodRunner:
    _quantizer: Quantizer

    def __init__(
        self, config: RunnerConfig, group: ProcessGroup, folder: Path, device: torch.device, memory: Budget
    ) -> None:
        """`memory` is all that this worker may use."""
        self._config, self._group, self._warnings = config, group, list[str]()
        self._model = StreamedModel(Checkpoint(config.source.find()), device)
        self._model.show(config.pictures, scores=False)
        on_gpu = device.type != "cpu"
        needs = job_footprint(self._model.spec, config.recipe, report=False, on_gpu=on_gpu)
        ram, vram = memory.ram_bytes - needs.base - (0 if on_gpu else needs.working), memory.vram_bytes - needs.working
        self._store = Store(folder, Budget(max(0, ram), max(0, vram)), device)
        self._sensitivities = Sensitivities(folder, self._model)
        self._backward_pass = BackwardPass(self._model, config.recipe)

    def backward_pass(self, method: str, number: int, *tensors: Tensor) -> Any:
        return self._backward_pass.call(method, number, *(tensor.to(self._model.device) for tensor in tensors))

    def begin(self, windows: Tensor) -> Iterator[str]:
        """Yields the names of the method's streams."""
        config = self._config
        job = JobContext(
            self._model, config.recipe, config.schemes, self._store, self._warnings.append, group=self._group
        )
        self._quantizer = Executor().quantizer(job, windows, self._sensitivities)
        yield from self._quantizer.streams

    def quantize(self, index: int, part: int, sensitivities: Mapping[str, bytes]) -> Iterator[SetOutput]:
        """Rank 0 sends what all ranks hold. An expert is sent by the one rank that solved it.

        The floats come last.
        """
        self._sensitivities.import_block(sensitivities)
        sublayer = self._model.load(index, part)
        is_main, rounded = self._group.rank == 0, set[str]()

        for weights in self._quantizer.quantize(sublayer):
            rounded |= {f"{name}.weight" for name in weights}
            if is_main or not weights.keys() <= sublayer.linears().keys():
                yield SetOutput(weights, {}, [])
        floats = {name: tensor for name, tensor in sublayer.parameters().items() if is_main and name not in rounded}
        yield SetOutput({}, floats, self._warnings)
        self._warnings.clear()

    def export_streams(self) -> Iterator[tuple[str, int, Tensor]]:
        """Here and below, a number counts the batches of all ranks."""
        for name, stream in self._quantizer.streams.items():
            for number in range(len(stream)):
                batch = self._quantizer.retry_on_oom(partial(stream.__getitem__, number))
                yield name, number * self._group.world_size + self._group.rank, batch

    def restore_batch(self, number: int, batches: Mapping[str, Tensor]) -> None:
        for name, batch in batches.items():
            placed = self._quantizer.retry_on_oom(partial(batch.to, self._model.device))
            self._quantizer.streams[name][number // self._group.world_size] = placed
