"""AWQ on one branch after another."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from quantui.calibration.activations import Activations
from quantui.methods.awq import clip_and_round, search_scales
from quantui.methods.effort import EFFORTS
from quantui.methods.hessian import is_usable
from quantui.models.streamed import LoadedBranch
from quantui.pipeline.basis import Basis
from quantui.pipeline.method import Quantized, Rounding, Setting
from quantui.pipeline.statistics import observe_original
from quantui.pipeline.trouble import note_dead_channels, note_unusable


class Awq(Rounding):
    def __init__(self, setting: Setting, batches: Sequence[Tensor]) -> None:
        super().__init__(setting)
        self._effort = EFFORTS[setting.recipe.effort]
        self._stream = self.streams["original"] = Activations(setting.store, map(setting.model.embed, batches))

    def quantize(self, index: int, branch: LoadedBranch) -> Iterator[Quantized]:
        """For the float format it yields nothing, and leaves the branch scaled for a tool that will round it."""
        probe = self.retry_on_oom(lambda: self._stream[0][:1])
        statistics = observe_original(branch, self._stream, self.setting.team)
        assert statistics.inner is not None
        schemes = [self.setting.schemes[next(iter(linears))] for linears in branch.stages()]
        if not self.setting.recipe.keep_basis:
            readers, exponents = [reader.weight for reader in branch.readers], self._effort.exponents
            writers, unshared = [branch.writer.weight], torch.arange(len(statistics.inputs), device=probe.device)
            searches = [
                partial(search_scales, readers, statistics.inputs, schemes[0], exponents, unshared),
                partial(search_scales, writers, statistics.inner, schemes[1], exponents, branch.owners),
            ]
            basis = Basis(*self.retry_on_oom(partial(self.setting.team.divide, searches)))
            self.change_basis(branch, basis, statistics, probe)
        if not self.setting.recipe.rounds:
            return
        hessians = statistics.inputs, statistics.inner
        for linears, hessian, scheme in zip(branch.stages(), hessians, schemes, strict=True):
            if not self.setting.team.agree(is_usable(hessian)):
                note_unusable(self.setting.warn, linears, hessian)
                yield {name: self.round_plainly(name, linear) for name, linear in linears.items()}
                continue
            note_dead_channels(self.setting.warn, linears, hessian)
            solve = partial(clip_and_round, hessian=hessian, scheme=scheme, candidates=self._effort.grids)
            yield {
                name: self.install(linear, partial(self.round_rows, solve, linear.weight))
                for name, linear in linears.items()
            }
