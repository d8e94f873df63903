"""GPTQ on one branch after another, with the folds and corrections around it."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from quantui.backends.in_torch import on_kernels
from quantui.calibration.activations import Activations
from quantui.core.weights import QuantizedWeight
from quantui.methods.effort import EFFORTS
from quantui.methods.folds import gptq_scales, head_rotations
from quantui.methods.gptq import gptq
from quantui.methods.hessian import Factor, factorize
from quantui.methods.two_sided import damp_costs, two_sided_gptq
from quantui.models.layout import ATTENTION
from quantui.models.streamed import LoadedBranch
from quantui.pipeline.basis import Basis
from quantui.pipeline.method import Quantized, Rounding, Setting
from quantui.pipeline.sensitivity import Sensitivities, Sensitivity
from quantui.pipeline.statistics import Emphasis, Statistics, advance, observe_readers, observe_writer
from quantui.pipeline.trouble import note_damping, note_dead_channels, note_unusable

# Short of full strength, since part of what the correction finds is the calibration text's noise.
CORRECTION = 0.8


class Gptq(Rounding):
    def __init__(self, setting: Setting, batches: Sequence[Tensor], sensitivities: Sensitivities) -> None:
        super().__init__(setting)
        self._effort = EFFORTS[setting.recipe.effort]
        self._sensitivities = sensitivities
        self._team = team = setting.team
        shares = team.gather([len(batch) for batch in batches])
        self._batch_sizes = [shares[number % team.size][number // team.size] for number in range(sum(map(len, shares)))]
        """Of the whole team's batches."""

        def embedded() -> Activations:
            return Activations(setting.store, map(setting.model.embed, batches))

        # The calibration text at the next branch's input: behind the quantized branches, and behind the float ones.
        self._quantized, self._original = embedded(), embedded() if self._effort.correct_drift else None
        self.streams["quantized"] = self._quantized
        if self._original is not None:
            self.streams["original"] = self._original

    def quantize(self, index: int, branch: LoadedBranch) -> Iterator[Quantized]:
        sensitivity = self.retry_on_oom(lambda: self._sensitivities[index, branch.layout])
        emphasis = Emphasis(self._factors(sensitivity.reader_weights), self._factors(sensitivity.writer_weights))
        statistics = observe_readers(branch, self._quantized, self._original, emphasis, self._team)
        if not self.setting.recipe.keep_basis:
            self._improve_basis(
                index, branch, statistics, sensitivity, self.retry_on_oom(lambda: self._quantized[0][:1])
            )
        readers = branch.stages()[0]
        factor = self._factorize(statistics.inputs, readers)
        if factor and statistics.drift is not None:
            repair = self.retry_on_oom(partial(self._team.by_rows, factor.solve, torch.cat, statistics.drift))
            for name, rows in self._own_rows(readers, sensitivity).items():
                weight = readers[name].weight[rows]
                weight.add_(self.retry_on_oom(partial(torch.matmul, weight, repair)), alpha=CORRECTION)
        rounded = self._round(readers, factor, sensitivity)
        del statistics, factor
        yield rounded
        yield self._quantize_writer(branch, rounded, emphasis, sensitivity)

    def _quantize_writer(
        self, branch: LoadedBranch, rounded_readers: Quantized, emphasis: Emphasis, sensitivity: Sensitivity
    ) -> Quantized:
        """Aim the writer at the original's residual stream, round it, and move the quantized stream past it."""
        readers, writers = branch.stages()
        # A GPU works the writer's inputs out again in less time than it would take to store and fetch them.
        inputs = Activations(self.setting.store) if self.setting.store.device.type == "cpu" else None
        with on_kernels(readers, rounded_readers):
            hessian, aims = observe_writer(branch, self._quantized, self._original, emphasis, inputs, self._team)
        factor = self._factorize(hessian, writers)
        rows = next(iter(self._own_rows(writers, sensitivity).values()), slice(0))
        weight = branch.writer.weight[rows]
        # What the writer gives as it stands is taken off through the Hessian, which saves running it on every token.
        shortfall = None if aims is None else aims[rows].addmm_(weight, hessian, alpha=-1)
        del hessian, aims
        if factor and shortfall is not None:
            weight.add_(self.retry_on_oom(partial(factor.solve, shortfall)), alpha=CORRECTION)
        del shortfall
        rounded = self._round(writers, factor, sensitivity)
        with on_kernels(writers, rounded):
            advance(branch, self._quantized, inputs)
        if inputs is not None:
            inputs.clear()
        return rounded

    def _own_rows(self, linears: dict[str, nn.Linear], sensitivity: Sensitivity) -> dict[str, slice]:
        """Those that this member corrects and rounds: whole blocks of costs, if there are enough to go round."""
        costs, counts = sensitivity.costs_of(linears), [len(linear.weight) for linear in linears.values()]
        unit = costs[0].shape[1] if sum(map(len, costs)) >= self._team.size else 1
        span, own, first = self._team.span(sum(counts) // unit), {}, 0
        for name, count in zip(linears, counts, strict=True):
            start, stop = max(0, unit * span.start - first), min(count, unit * span.stop - first)
            if start < stop:
                own[name] = slice(start, stop)
            first += count
        return own

    def _factors(self, weights: Tensor) -> tuple[Tensor, ...]:
        """Square roots of the weight that each token of this member's batches gets in a Hessian."""
        # The root, since each token's gradient is a single noisy draw.
        weights = (weights / weights.mean()).nan_to_num(1.0).sqrt()
        windows = sum(self._batch_sizes)
        if len(weights) < windows:
            # Of what a few windows show, only the first token's weight holds for the others: attention rests on it.
            first, rest = weights[:, 0].mean(), weights[:, 1:].mean()
            weights = torch.cat([first.expand(windows, 1), rest.expand(windows, weights.shape[1] - 1)], dim=1)
        return tuple(self._team.share(weights.sqrt()[..., None].split(self._batch_sizes)))

    def _improve_basis(
        self, index: int, branch: LoadedBranch, statistics: Statistics, sensitivity: Sensitivity, probe: Tensor
    ) -> None:
        basis = self.retry_on_oom(partial(self._team.once, partial(self._choose_basis, index, branch, statistics)))
        if self.change_basis(branch, basis, statistics, probe) and basis.rotations is not None:
            carrier = f"{branch.name}.{branch.layout.carrier}"
            sensitivity.costs[carrier] = basis.rotations @ sensitivity.costs[carrier] @ basis.rotations.mT

    def _choose_basis(self, index: int, branch: LoadedBranch, statistics: Statistics) -> Basis:
        basis = Basis(gptq_scales([reader.weight for reader in branch.readers], statistics.inputs.diagonal()))
        if branch.layout is ATTENTION:
            shape = self.setting.model.architecture
            # Seeded by block, so that a resumed job draws what an unbroken one would.
            generator = torch.Generator().manual_seed(self.setting.recipe.seed + index)
            basis.rotations = head_rotations(shape.kv_heads, shape.head_dim, generator).to(statistics.inputs.device)
        elif statistics.inner_energy is not None:
            basis.carrier_scales = gptq_scales([branch.writer.weight], statistics.inner_energy)
        return basis

    def _factorize(self, hessian: Tensor, linears: dict[str, nn.Linear]) -> Factor | None:
        factor = self.retry_on_oom(partial(factorize, hessian, self.setting.schemes[next(iter(linears))].group_size))
        if self._team.agree(factor is not None) and factor:
            note_dead_channels(self.setting.warn, linears, hessian)
            note_damping(self.setting.warn, linears, factor)
            return factor
        note_unusable(self.setting.warn, linears, hessian)
        return None

    def _round(self, linears: dict[str, nn.Linear], factor: Factor | None, sensitivity: Sensitivity) -> Quantized:
        if factor is None:
            return {name: self.round_plainly(name, linear) for name, linear in linears.items()}
        effort, scheme = self._effort, self.setting.schemes[next(iter(linears))]
        solve = partial(gptq, factor=factor, scheme=scheme, candidates=effort.grids)
        own, team = self._own_rows(linears, sensitivity), self._team

        def round_all() -> QuantizedWeight:
            weights = [linears[name].weight[rows] for name, rows in own.items()]
            if not (blocks := sensitivity.costs_of(linears)):
                return joined(list(map(solve, weights)))
            # Together, since the column loop costs much the same for any number of rows.
            costs = damp_costs(torch.cat(blocks), sensitivity.writer_weights.numel())
            if len(costs) < team.size:  # Too few to go round, so the members share each pass.
                stacked = torch.cat([part for parts in team.gather(weights) for part in parts])
                return two_sided_gptq(stacked, costs, effort.row_passes, partial(self.round_rows, solve))
            return joined([two_sided_gptq(torch.cat(weights), costs[team.span(len(costs))], effort.row_passes, solve)])

        def joined(own: list[QuantizedWeight]) -> QuantizedWeight:
            return QuantizedWeight.stack_rows([part for parts in team.gather(own) for part in parts])

        rounded = self.retry_on_oom(round_all)
        rows = torch.arange(rounded.shape[0], device=factor.order.device)
        owned = rows.split([len(linear.weight) for linear in linears.values()])
        return {
            name: self.install(linear, partial(rounded.take_rows, its))
            for (name, linear), its in zip(linears.items(), owned, strict=True)
        }
