"""Quantizes a module of experts, with one in memory at a time, or one for each member of a team."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from quantui.devices import fast_products
from quantui.families.experts import Expert
from quantui.families.whole_blocks import LoadedBlock
from quantui.methods.hessian import Moments
from quantui.pipeline.basis import holds
from quantui.pipeline.method import Quantized, Setting
from quantui.pipeline.routed import Routed
from quantui.pipeline.solver import Linears, Solver

FEWEST_TOKENS = 32
_PROBE_TOKENS = 16


@dataclass
class _Observed:
    expert: Expert
    linears: Linears
    hessians: list[Tensor] | None
    """Of its input and of what its last linear reads. None if it saw too few tokens."""


def quantize_experts(
    setting: Setting, block: LoadedBlock, path: str, routed: Routed, original: Routed | None
) -> Iterator[Quantized]:
    """Yields an expert at a time. `routed` gets their outputs, rounded for GPTQ, and `original` the float ones."""
    team, recipe, count = setting.team, setting.recipe, len(block.experts[path])
    tokens = routed.counts(count)
    team.sum(tokens)
    starved = (tokens < FEWEST_TOKENS).tolist()
    if any(starved) and recipe.rounds:
        setting.warn(
            f"In {block.name}, {sum(starved)} of {count} experts saw fewer than {FEWEST_TOKENS} tokens and were "
            "rounded plainly. More calibration samples, or more varied ones, would reach them."
        )
    for first in range(0, count, team.size):
        group = []
        for number in range(first, min(count, first + team.size)):
            linears = block.expert_linears(path, number)
            expert = Expert(block.module.get_submodule(path), number, list(linears.values()))
            if floats := (routed if recipe.method == "awq" else original):
                floats.add_outputs(expert)
            if recipe.rounds:
                group.append(_Observed(expert, linears, None if starved[number] else _observe(setting, expert, routed)))
        for each, weights in zip(group, team.divide([partial(_solve, setting, each) for each in group]), strict=True):
            for name, weight in weights.items():
                weight.dequantize(out=each.linears[name].weight.data)
                block.install(name, weight, setting.store.folder)
            if recipe.method == "gptq":
                routed.add_outputs(each.expert)
            yield weights


def _observe(setting: Setting, expert: Expert, routed: Routed) -> list[Tensor]:
    """A token counts by the share that the router gives this expert, as its error will."""
    last: Any = expert.linears[-1]
    outer, inner = (Moments(width, last.weight.device) for width in last.weight.shape)
    with fast_products():
        for _, inputs, shares in routed.inputs(expert.number):
            outer.add(inputs * shares)
            inner.add(expert.inner(inputs) * shares)
    hessians = [outer.total(), inner.total()]
    setting.team.sum(*hessians)
    return hessians


def _solve(setting: Setting, observed: _Observed) -> Quantized:
    solver = Solver(setting)
    if observed.hessians is None:
        return solver.plainly(observed.linears)
    *readers, writer = observed.linears.items()
    if not setting.recipe.keep_basis and not observed.expert.owner.has_bias:
        _fold(solver, observed.expert, dict([writer]), *observed.hessians)
    weights: Quantized = {}
    for linears, hessian in zip((dict(readers), dict([writer])), observed.hessians, strict=True):
        tasks = solver.tasks(linears, hessian)
        weights |= (
            solver.plainly(linears) if tasks is None else dict(zip(linears, (task() for task in tasks), strict=True))
        )
    return weights


def _fold(solver: Solver, expert: Expert, writer: Linears, outer: Tensor, inner: Tensor) -> None:
    """Scales between the up and the down projection, if its activation lets them pass."""
    up, down = (cast(Any, linear).weight for linear in expert.linears[-2:])
    if getattr(expert.owner, "limit", None) or getattr(expert.owner, "swiglu_limit", None):
        return  # A clamp that a probe may not reach would still see the scales.
    scales = solver.scales(writer, inner, torch.arange(len(inner), device=inner.device))
    noise = torch.randn(_PROBE_TOKENS, len(outer), generator=torch.Generator().manual_seed(0)).to(outer.device)
    energy = outer.diagonal()
    probe = noise * (energy / energy.mean()).nan_to_num(1.0).sqrt()
    before, unscaled = expert.inner(probe), up.clone()
    up.div_(scales[:, None])
    if holds(before, expert.inner(probe) * scales):
        down.mul_(scales)
        inner.div_(scales).div_(scales[:, None])
    else:
        up.copy_(unscaled)
