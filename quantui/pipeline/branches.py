"""Quantizes one residual branch after another, carrying the calibration activations along."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from quantui.activations import Activations, Store
from quantui.checkpoint.dtypes import stored_dtype
from quantui.errors import QuantUIError
from quantui.families.layout import ATTENTION, Branch
from quantui.families.streamed import LoadedBranch, StreamedModel
from quantui.methods import awq
from quantui.methods.correction import correction
from quantui.methods.effort import EFFORTS
from quantui.methods.folds import balancing_scales, column_spread
from quantui.methods.gptq import gptq
from quantui.methods.grid import round_to_nearest
from quantui.methods.hessian import Factor, Moments, factorize, group_aware_order
from quantui.pipeline.basis import Basis, column_owners, fold, rebase_inner_moments, rebase_input_moments
from quantui.recipe import Recipe
from quantui.scheme import Scheme
from quantui.weights import QuantizedWeight

Quantized = dict[str, QuantizedWeight]
DAMPING = 0.05
_PROBE_TOKENS = 512


@dataclass
class Statistics:
    inputs: Tensor
    inner: Tensor
    drift: Tensor | None


class BranchQuantizer:
    def __init__(
        self,
        model: StreamedModel,
        recipe: Recipe,
        schemes: Mapping[str, Scheme],
        batches: Sequence[Tensor],
        store: Store,
        warn: Callable[[str], None],
    ) -> None:
        self._model, self._recipe, self._schemes, self._warn, self._store = model, recipe, schemes, warn, store
        self._effort = EFFORTS[recipe.effort]
        self._correct = recipe.method == "gptq" and self._effort.correct_drift
        self._float, self._quantized = Activations(store), Activations(store)
        for tokens in batches:
            self._float.append(model.embed(tokens))
            if self._correct:
                self._quantized.append(model.embed(tokens))

    def quantize(self, index: int, layout: Branch) -> tuple[LoadedBranch, Quantized]:
        branch = self._model.branch(index, layout)
        if self._recipe.method == "rtn":
            return branch, {n: round_to_nearest(m.weight, self._schemes[n]) for n, m in branch.linears().items()}
        probe = self._float[0][:1].clone()
        stats = self._observe(branch)
        owners = column_owners(branch, self._model.architecture.head_dim)
        scheme = self._schemes[next(iter(branch.linears()))]
        readers = [reader.weight for reader in branch.readers]
        each = torch.arange(len(stats.inputs), device=owners.device)
        if not self._recipe.keep_basis:
            if self._recipe.method == "awq":
                basis = Basis(
                    awq.search_scales(readers, stats.inputs, scheme, self._effort.exponents, each),
                    awq.search_scales([branch.writer.weight], stats.inner, scheme, self._effort.exponents, owners),
                )
            else:
                basis = Basis(balancing_scales(stats.inputs.diagonal(), column_spread(readers), each, 0.25, 0.5))
                if layout is ATTENTION:
                    a = self._model.architecture
                    basis.head_maps = torch.linalg.qr(torch.randn(a.kv_heads, a.head_dim, a.head_dim))[0]
                else:
                    spread = column_spread([branch.writer.weight])
                    basis.inner_scales = balancing_scales(stats.inner.diagonal(), spread, owners, 0.25, 0.5)
            dtype = stored_dtype(self._model.checkpoint.tensors[f"{branch.name}.{layout.norm}.weight"])
            assert fold(branch, basis, owners, dtype, probe)
            rebase_input_moments(stats.inputs, basis)
            if stats.drift is not None:
                rebase_input_moments(stats.drift, basis)
            stats.inner = rebase_inner_moments(stats.inner, basis, owners)
        *readers, (writer_name, writer) = branch.linears().items()
        if self._recipe.method == "awq":
            return branch, {
                n: awq.clip_and_round(
                    m.weight, stats.inner if m is writer else stats.inputs, self._schemes[n], self._effort.grids
                )
                for n, m in branch.linears().items()
            }
        result = {}
        factor = factorize(stats.inputs, group_aware_order(stats.inputs.diagonal(), scheme.group_size), DAMPING)
        for name, linear in readers:
            if self._correct:
                linear.weight += correction(linear.weight @ stats.drift, factor)
            result[name] = gptq(linear.weight, factor, self._schemes[name], self._effort.grids)
            linear.weight.copy_(result[name].dequantize())
        factor = factorize(stats.inner, group_aware_order(stats.inner.diagonal(), scheme.group_size), DAMPING)
        inner = Activations(self._store)
        if self._correct:
            missed = writer.weight.new_zeros(2, *writer.weight.shape)
            for number, (hidden, target) in enumerate(zip(self._quantized, self._float, strict=True)):
                mixed = branch.mix(branch.norm(hidden))
                missed[number % 2].addmm_((target - hidden - writer(mixed)).flatten(0, 1).T, mixed.flatten(0, 1))
                inner.append(mixed)
            writer.weight += correction(missed, factor)
        result[writer_name] = gptq(writer.weight, factor, self._schemes[writer_name], self._effort.grids)
        writer.weight.copy_(result[writer_name].dequantize())
        for number, mixed in enumerate(inner):
            self._quantized[number] = self._quantized[number] + writer(mixed)
        inner.clear()
        return branch, result

    def _observe(self, branch: LoadedBranch) -> Statistics:
        rows, columns = branch.writer.weight.shape
        device = self._model.device
        inputs, inner = Moments(rows, device), Moments(columns, device)
        drift = torch.zeros(2, rows, rows, device=device) if self._correct else None
        for number, hidden in enumerate(self._float):
            normed = branch.norm(hidden)
            mixed = branch.mix(normed)
            inputs.add(normed)
            inner.add(mixed)
            self._float[number] = hidden + branch.writer(mixed)
            if drift is not None:
                seen = branch.norm(self._quantized[number]).flatten(0, 1)
                drift[number % 2].addmm_((normed.flatten(0, 1) - seen).T, seen)
        return Statistics(inputs.total(), inner.total(), drift)
