"""What the methods share: a branch goes in as floats, and comes out a set of linears at a time."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from quantui.calibration.activations import Activations, Store
from quantui.core.process_group import SINGLE_PROCESS, ProcessGroup
from quantui.core.scheme import IntScheme
from quantui.core.weights import QuantizedWeight
from quantui.methods.grid import round_to_nearest
from quantui.methods.recipe import Recipe
from quantui.models.streamed import LoadedBranch, StreamedModel
from quantui.pipeline.basis import Basis, fold, rebase
from quantui.pipeline.statistics import Statistics
from quantui.sources.dtypes import stored_dtype

Quantized = dict[str, QuantizedWeight]


@dataclass(frozen=True)
class Setting:
    model: StreamedModel
    recipe: Recipe
    schemes: Mapping[str, IntScheme]
    store: Store
    warn: Callable[[str], None]
    team: ProcessGroup = SINGLE_PROCESS


class Rounding:
    """Plain rounding, and the base of the methods that calibrate."""

    def __init__(self, setting: Setting) -> None:
        self.setting = setting
        setting.model.retry_on_oom = setting.store.retry_on_oom
        self.retry_on_oom: Callable[..., Any] = partial(setting.team.retried, setting.store.retry_on_oom)
        self.streams: dict[str, Activations] = {}
        """All that the method carries from one block to the next."""

    def quantize(self, index: int, branch: LoadedBranch) -> Iterator[Quantized]:
        """Yields the readers, then the writer. By then the branch holds their quantized values."""
        for linears in branch.stages():
            yield {name: self.round_plainly(name, linear) for name, linear in linears.items()}

    def export_streams(self) -> Iterator[tuple[str, int, Tensor]]:
        """Each stream's name, a batch's number, and the batch. No number depends on how many workers there are."""
        for name, stream in self.streams.items():
            for number, batch in enumerate(stream):
                yield name, number, batch

    def restore_streams(self, read: Callable[[str, int], Tensor]) -> None:
        """Go back to what `export_streams` gave at the end of some block."""
        for name, stream in self.streams.items():
            for number in range(len(stream)):
                stream[number] = self.retry_on_oom(partial(read(name, number).to, self.setting.store.device))

    def round_plainly(self, name: str, linear: nn.Linear) -> QuantizedWeight:
        return self.install(linear, lambda: round_to_nearest(linear.weight, self.setting.schemes[name]))

    def install(self, linear: nn.Linear, make: Callable[[], QuantizedWeight]) -> QuantizedWeight:
        """Give the linear the values of the weight that `make` returns."""
        weight = self.retry_on_oom(make)
        self.retry_on_oom(lambda: weight.dequantize(out=linear.weight.data))
        return weight

    def round_rows(self, solve: Callable[[Tensor], QuantizedWeight], rows: Tensor) -> QuantizedWeight:
        """Each member of the team takes some of them."""
        return self.setting.team.by_rows(solve, QuantizedWeight.stack_rows, rows)

    def change_basis(self, branch: LoadedBranch, basis: Basis, statistics: Statistics, probe: Tensor) -> bool:
        """Fold `basis` into the branch and its statistics, unless that changes what the branch computes."""
        model = self.setting.model
        norm_dtype = stored_dtype(model.checkpoint.tensors[f"{branch.name}.{branch.layout.norm}.weight"])

        def restore() -> None:
            for name, tensor in branch.parameters().items():
                tensor.copy_(model.checkpoint.tensor(name))

        def attempt() -> bool:
            try:
                return fold(branch, basis, norm_dtype, probe)
            except torch.OutOfMemoryError:
                restore()
                raise

        if self.setting.team.agree(self.retry_on_oom(attempt)):
            rebase(statistics, basis, branch.owners)
            return True
        restore()
        self.setting.warn(f"{branch.name}.{branch.layout.module} keeps its own basis: a fold failed its check.")
        return False
