"""AWQ's scales without its rounding, for a tool that will round the weights itself."""

from collections.abc import Iterator

from torch import Tensor

from quantui.families.streamed import LoadedBranch
from quantui.pipeline.awq_method import Awq
from quantui.pipeline.basis import Basis
from quantui.pipeline.method import Quantized
from quantui.pipeline.statistics import Statistics


class AwqScaling(Awq):
    def quantize(self, index: int, branch: LoadedBranch) -> Iterator[Quantized]:
        """Yields nothing, and leaves the branch scaled."""
        next(super().quantize(index, branch))  # AWQ folds its scales, and rounds the readers, before it first yields.
        for reader in branch.readers:
            reader.weight.copy_(self._scaled.pop(0))
        yield from ()

    def change_basis(self, branch: LoadedBranch, basis: Basis, statistics: Statistics, probe: Tensor) -> bool:
        changed = super().change_basis(branch, basis, statistics, probe)
        self._scaled = [reader.weight.to(self.setting.model.checkpoint.dtype, copy=True) for reader in branch.readers]
        return changed
