"""Rounds linears that share an input, by the recipe's method, given what calibration saw of that input."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from quantui.core.weights import QuantizedWeight
from quantui.methods.awq import clip_and_round, search_scales
from quantui.methods.effort import EFFORTS
from quantui.methods.folds import gptq_scales
from quantui.methods.gptq import gptq
from quantui.methods.grid import round_to_nearest
from quantui.methods.hessian import factorize, is_usable
from quantui.pipeline.method import Quantized, Setting
from quantui.pipeline.trouble import note_damping, note_unusable

Linears = Mapping[str, nn.Linear]


class Solver:
    def __init__(self, setting: Setting) -> None:
        self.effort = EFFORTS[setting.recipe.effort]
        self._awq, self._schemes = setting.recipe.method == "awq", setting.schemes
        self._team, self._warn = setting.team, setting.warn
        self._with_room: Callable[..., Any] = partial(setting.team.retried, setting.store.retry_on_oom)

    def plainly(self, linears: Linears) -> Quantized:
        return {name: round_to_nearest(linear.weight, self._schemes[name]) for name, linear in linears.items()}

    def scales(self, linears: Linears, moments: Tensor, owners: Tensor) -> Tensor:
        """A scale for each owner of columns. GPTQ needs only the Hessian's diagonal."""
        weights = [linear.weight for linear in linears.values()]
        if self._awq:
            return search_scales(weights, moments, self._schemes[next(iter(linears))], self.effort.exponents, owners)
        return gptq_scales(weights, moments if moments.ndim == 1 else moments.diagonal(), owners)

    def calibrated(self, linears: Linears, hessian: Tensor, drift: Tensor | None = None) -> Quantized | None:
        """None if the Hessian is of no use. Each member of the team takes some of the rows."""
        schemes, grids = self._schemes, self.effort.grids
        factor = repair = None
        if not self._awq:
            factor = self._with_room(partial(factorize, hessian, schemes[next(iter(linears))].group_size))
        if not self._team.agree(is_usable(hessian) if self._awq else factor is not None):
            note_unusable(self._warn, linears, hessian)
            return None
        if factor is not None:
            note_damping(self._warn, linears, factor)
            repair = None if drift is None else self._by_rows(factor.solve, torch.cat, drift)

        def solve(name: str, rows: Tensor) -> QuantizedWeight:
            if factor is None:
                return clip_and_round(rows, hessian, schemes[name], grids)
            return gptq(rows if repair is None else rows.addmm(rows, repair), factor, schemes[name], grids)

        join = QuantizedWeight.stack_rows
        return {name: self._by_rows(partial(solve, name), join, own.weight) for name, own in linears.items()}

    def _by_rows(self, solve: Callable[[Tensor], Any], join: Callable[[Any], Any], rows: Tensor) -> Any:
        return self._with_room(partial(self._team.by_rows, solve, join, rows))
