"""Rounds linears that share an input, by the recipe's method, given what calibration saw of that input."""

from collections.abc import Callable, Mapping
from functools import partial

from torch import Tensor, nn

from quantui.methods.awq import clip_and_round, search_scales
from quantui.methods.effort import EFFORTS
from quantui.methods.folds import gptq_scales
from quantui.methods.gptq import gptq
from quantui.methods.grid import round_to_nearest
from quantui.methods.hessian import factorize, is_usable
from quantui.pipeline.method import Quantized, Setting
from quantui.pipeline.trouble import note_damping, note_unusable
from quantui.weights import QuantizedWeight

Linears = Mapping[str, nn.Linear]


class Solver:
    def __init__(self, setting: Setting) -> None:
        self.effort = EFFORTS[setting.recipe.effort]
        self._awq, self._schemes = setting.recipe.method == "awq", setting.schemes
        self._with_room, self._warn = setting.store.with_room, setting.warn

    def plainly(self, linears: Linears) -> Quantized:
        return {name: round_to_nearest(linear.weight, self._schemes[name]) for name, linear in linears.items()}

    def scales(self, linears: Linears, moments: Tensor, owners: Tensor) -> Tensor:
        """A scale for each owner of columns. GPTQ needs only the Hessian's diagonal."""
        weights = [linear.weight for linear in linears.values()]
        if self._awq:
            return search_scales(weights, moments, self._schemes[next(iter(linears))], self.effort.exponents, owners)
        return gptq_scales(weights, moments if moments.ndim == 1 else moments.diagonal(), owners)

    def tasks(
        self, linears: Linears, hessian: Tensor, drift: Tensor | None = None
    ) -> list[Callable[[], QuantizedWeight]] | None:
        """One for each linear, or None if the Hessian is of no use."""
        schemes, grids = self._schemes, self.effort.grids
        if self._awq and is_usable(hessian):
            return [partial(clip_and_round, own.weight, hessian, schemes[name], grids) for name, own in linears.items()]
        factor = self._with_room(partial(factorize, hessian, schemes[next(iter(linears))].group_size))
        if factor is None:
            note_unusable(self._warn, linears, hessian)
            return None
        note_damping(self._warn, linears, factor)
        repair = None if drift is None else self._with_room(partial(factor.solve, drift))

        def solve(name: str, weight: Tensor) -> QuantizedWeight:
            return gptq(weight if repair is None else weight.addmm(weight, repair), factor, schemes[name], grids)

        return [partial(self._with_room, partial(solve, name, own.weight)) for name, own in linears.items()]
