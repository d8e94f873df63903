"""Quantizes a module of experts, with one in memory at a time. Each is read by only one member of a team."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor

from quantui.core.process_group import SINGLE_PROCESS
from quantui.hardware.devices import fast_products
from quantui.methods.hessian import Moments
from quantui.methods.recipe import Recipe
from quantui.models.experts import Expert
from quantui.models.whole_blocks import LoadedBlock
from quantui.pipeline.basis import holds
from quantui.pipeline.method import Quantized, Setting
from quantui.pipeline.routed import Routed
from quantui.pipeline.solver import Linears, Solver

FEWEST_TOKENS = 32
_PROBE_TOKENS = 16


def quantize_experts(
    setting: Setting, block: LoadedBlock, path: str, routed: Routed, original: Routed | None
) -> Iterator[Quantized]:
    """Yields this member's experts. `routed` gets the outputs of all, rounded for GPTQ, and `original` float ones."""
    team, recipe, count = setting.team, setting.recipe, len(block.experts[path])
    tokens = routed.counts(count)
    starved = (tokens < FEWEST_TOKENS).tolist()
    if any(starved) and recipe.rounds:
        setting.warn(
            f"In {block.name}, {sum(starved)} of {count} experts saw fewer than {FEWEST_TOKENS} tokens and were "
            "rounded plainly. More calibration samples, or more varied ones, would reach them."
        )
    solver = Solver(replace(setting, team=SINGLE_PROCESS))
    # Dealt out by their load, so that the members end together.
    for number in sorted(team.share(tokens.argsort(stable=True).tolist())):
        linears = block.expert_linears(path, number)
        expert = Expert(block.module.get_submodule(path), number, list(linears.values()))
        if floats := (routed if recipe.method == "awq" else original):
            floats.add_outputs(expert)
        if not recipe.rounds:
            continue
        weights = solver.plainly(linears) if starved[number] else _solve(solver, expert, linears, routed, recipe)
        for name, weight in weights.items():
            weight.dequantize(out=linears[name].weight.data)
            block.install(name, weight, setting.store.folder)
        if recipe.method == "gptq":
            routed.add_outputs(expert)
        yield weights
    for each in filter(None, (routed, original)):
        each.pool_outputs()


def _observe(expert: Expert, routed: Routed) -> list[Tensor]:
    """The Hessians of its input and of what its last linear reads.

    A token counts by the share that the router gives this expert, as its error will.
    """
    last: Any = expert.linears[-1]
    outer, inner = (Moments(width, last.weight.device) for width in last.weight.shape)
    with fast_products():
        for _, inputs, shares in routed.inputs(expert.number):
            outer.add(inputs * shares)
            inner.add(expert.inner(inputs) * shares)
    return [outer.total(), inner.total()]


def _solve(solver: Solver, expert: Expert, linears: Linears, routed: Routed, recipe: Recipe) -> Quantized:
    hessians = _observe(expert, routed)
    *readers, writer = linears.items()
    if not recipe.keep_basis and not expert.owner.has_bias:
        _fold(solver, expert, dict([writer]), *hessians)
    weights: Quantized = {}
    for stage, hessian in zip((dict(readers), dict([writer])), hessians, strict=True):
        weights |= solver.calibrated(stage, hessian) or solver.plainly(stage)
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
