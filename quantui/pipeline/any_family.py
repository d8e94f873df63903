"""GPTQ, AWQ and plain rounding for a block of any surveyed family, a stage at a time."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from quantui.backends.in_torch import on_kernels
from quantui.calibration.activations import Activations
from quantui.hardware.devices import fast_products
from quantui.methods.hessian import Moments
from quantui.models.replay import Call
from quantui.models.structure import Stage
from quantui.models.whole_blocks import LoadedBlock
from quantui.pipeline.experts import quantize_experts
from quantui.pipeline.found_folds import Folds
from quantui.pipeline.gptq_method import CORRECTION
from quantui.pipeline.method import Quantized, Rounding, Setting
from quantui.pipeline.routed import Passes
from quantui.pipeline.solver import Solver
from quantui.pipeline.trouble import note_dead_channels

_ENERGY_STRIDE = 8


class AnyRounding(Rounding):
    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self._solver = Solver(setting)

    def quantize(self, index: int, branch: Any) -> Iterator[Quantized]:
        for stage in branch.stages:
            path = stage.paths[0]
            if path not in branch.experts:
                yield self._installed(branch, self._solver.plainly(branch.linears(stage)))
            for number in range(len(branch.experts.get(path, ()))):
                yield self._installed(branch, self._solver.plainly(branch.expert_linears(path, number)))

    def _installed(self, block: LoadedBlock, weights: Quantized) -> Quantized:
        for name, weight in weights.items():
            block.install(name, weight, self.setting.store.folder)
        return weights

    def _stream(self, name: str, batches: Sequence[Tensor]) -> Activations:
        self.streams[name] = Activations(self.setting.store, map(self.setting.model.embed, batches))
        return self.streams[name]

    def _fold(self, block: LoadedBlock, probe: Tensor, moments: Mapping[Stage, Tensor]) -> dict[Stage, Tensor]:
        """`moments` are Hessians, or their diagonals. Returns the factors that each stage's columns took."""
        team, factors = self.setting.team, {}
        with block.without_experts():
            folds = Folds(self.setting.model, block, probe, team)
            # From the last, so that each stage's weights are weighed with the scales that its rows have taken.
            for stage in reversed(list(moments)):
                if outlet := folds.outlet(stage):
                    scales = team.once(
                        partial(self._solver.scales, block.linears(stage), moments[stage], outlet.owners)
                    )
                    factors[stage] = folds.apply(stage, outlet, scales)
            if folds.output_holds():
                return factors
        block.reload()
        self.setting.warn(f"{block.name} keeps its own basis: a fold failed its check.")
        return {}

    def _round(self, block: LoadedBlock, stage: Stage, hessian: Tensor, drift: Tensor | None = None) -> Quantized:
        linears = block.linears(stage)
        weights = self._solver.calibrated(linears, hessian, None if drift is None else drift.mul_(CORRECTION))
        if weights:
            note_dead_channels(self.setting.warn, linears, hessian)
        return self._installed(block, weights or self._solver.plainly(linears))


class AnyAwq(AnyRounding):
    def __init__(self, setting: Setting, batches: Sequence[Tensor]) -> None:
        super().__init__(setting)
        self._original = self._stream("original", batches)

    def quantize(self, index: int, branch: Any) -> Iterator[Quantized]:
        """For the float format it yields nothing, and leaves the block scaled for a tool that will round it."""
        team, probe, recipe = self.setting.team, self._original[0][:1], self.setting.recipe
        passes = Passes(branch, self._original, team)
        for path in branch.experts:
            yield from quantize_experts(self.setting, branch, path, passes.route(path), original=None)
        moments = {stage: Moments(_width(branch, stage), probe.device) for stage in _linear_stages(branch)}
        with _watching(branch, {stage: own.add for stage, own in moments.items()}), fast_products():
            passes.advance()
        team.sum(*(panel for own in moments.values() for panel in own.panels()))
        hessians = {stage: own.total() for stage, own in moments.items()}
        for stage, factors in ({} if recipe.keep_basis else self._fold(branch, probe, hessians)).items():
            hessians[stage].div_(factors).div_(factors[:, None])
        for stage, hessian in hessians.items() if recipe.rounds else ():
            yield self._round(branch, stage, hessian)


class AnyGptq(AnyRounding):
    """Each stage sees its inputs as the stages before it, already rounded, will give them."""

    def __init__(self, setting: Setting, batches: Sequence[Tensor]) -> None:
        super().__init__(setting)
        self._quantized = self._stream("quantized", batches)
        self._original = self._stream("original", batches) if self._solver.effort.correct_drift else None

    def quantize(self, index: int, branch: Any) -> Iterator[Quantized]:
        if not self.setting.recipe.keep_basis:
            self._fold(branch, self._quantized[0][:1], self._energies(branch))
        quantized = Passes(branch, self._quantized, self.setting.team)
        original = None if self._original is None else Passes(branch.copy(), self._original, self.setting.team)
        with ExitStack() as kernels:
            for stage in branch.stages:
                if (path := stage.paths[0]) in branch.experts:
                    routed, as_original = quantized.route(path), original.route(path) if original else None
                    yield from quantize_experts(self.setting, branch, path, routed, as_original)
                    continue
                rounded = self._round(branch, stage, *self._observe(stage, quantized, original))
                yield rounded
                kernels.enter_context(on_kernels(branch.linears(stage), rounded))
            with fast_products():
                for passes in filter(None, (quantized, original)):
                    passes.advance()

    def _energies(self, block: LoadedBlock) -> dict[Stage, Tensor]:
        """Each input's sum of squares. A sample serves the channel scales."""
        device, stream, team = self.setting.store.device, self._quantized, self.setting.team
        sums = {stage: torch.zeros(_width(block, stage), device=device) for stage in _linear_stages(block)}

        def add(total: Tensor, inputs: Tensor) -> None:
            total += inputs.reshape(-1, len(total)).square().sum(0)

        with _watching(block, {stage: partial(add, total) for stage, total in sums.items()}), block.without_experts():
            for number in range(len(stream)):
                if (team.rank + team.size * number) % _ENERGY_STRIDE == 0:  # The same ones in a team of any size.
                    block(stream[number])
        team.sum(*sums.values())
        return sums

    def _observe(self, stage: Stage, quantized: Passes, original: Passes | None) -> tuple[Tensor, Tensor | None]:
        """The stage's Hessian, and the sum of (original input - quantized input) x (quantized input)ᵀ."""
        width, device = _width(quantized.block, stage), self.setting.store.device

        def inputs(passes: Passes) -> Iterator[Tensor]:
            for window in passes.windows():
                yield passes.block.call_of(stage.paths[0], window).first.reshape(-1, width)

        moments, drift = Moments(width, device), None
        with fast_products():
            if original is None:
                for seen in inputs(quantized):
                    moments.add(seen)
            else:
                drift = torch.zeros(width, width, device=device)
                for seen, wanted in zip(inputs(quantized), inputs(original), strict=True):
                    moments.add(seen)
                    drift.addmm_((wanted - seen).T, seen)
        self.setting.team.sum(*moments.panels(), *([] if drift is None else [drift]))
        return moments.total(), drift


def _linear_stages(block: LoadedBlock) -> list[Stage]:
    return [stage for stage in block.stages if stage.paths[0] in block.stored]


def _width(block: LoadedBlock, stage: Stage) -> int:
    return block.stored[stage.paths[0]].shape[1]


def _watching(block: LoadedBlock, watchers: Mapping[Stage, Callable[[Tensor], None]]) -> ExitStack:
    """Meanwhile, each watcher is given its stage's inputs."""

    def hook(watch: Callable[[Tensor], None], _: object, arguments: Any, options: Any) -> None:
        watch(Call(arguments, options).first)

    hooks = ExitStack()
    for stage, watch in watchers.items():
        module = block.module.get_submodule(stage.paths[0])
        hooks.enter_context(module.register_forward_pre_hook(partial(hook, watch), with_kwargs=True))
    return hooks
