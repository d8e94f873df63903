"""What rounding costs in each of several schemes, from really rounding a few rows and trying them on other tokens."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from quantui.core.ggml_types import GgmlScheme
from quantui.core.scheme import Scheme
from quantui.methods.effort import EFFORTS
from quantui.methods.ggml import round_rows
from quantui.methods.gptq import gptq
from quantui.methods.grid import round_to_nearest
from quantui.methods.hessian import Factor, Moments, factorize

TRIAL_ROWS = 16
# With no gradients, the KL that is assumed for each unit of relative squared error in a linear's outputs.
_USUAL_SENSITIVITY = 0.05


class Trial(NamedTuple):
    """Of linears that share an input."""

    rows: Sequence[Tensor]
    """A sample of each one's."""
    fitted: Tensor | None
    """The inputs that the Hessian is made from. With none, weights are rounded to nearest."""
    tested: Tensor
    """Other inputs, since feedback always looks better on its own tokens."""
    token_weights: Sequence[Tensor | None]
    """For each linear and tested token: the sum over all rows of the squared gradient times the row's squared norm."""
    scales: Callable[[Tensor], Tensor] | None = None
    """From each input channel's energy, the channel scales that will be folded in."""


def sample_rows(weight: Tensor) -> Tensor:
    return weight[:: max(1, len(weight) // TRIAL_ROWS)][:TRIAL_ROWS]


def hessian_of(inputs: Tensor) -> Tensor:
    moments = Moments(inputs.shape[1], inputs.device)
    moments.add(inputs)
    return moments.total()


def run_trial(trial: Trial, schemes: Collection[Scheme]) -> list[dict[Scheme, float]]:
    """For each linear, the KL that each scheme adds, to second order, summed over the tested tokens."""
    rows, tested, factor = torch.cat(list(trial.rows)), trial.tested, None
    energy = (tested if trial.fitted is None else trial.fitted).square().sum(0)
    scales = trial.scales(energy).nan_to_num(1.0) if trial.scales else torch.ones_like(energy)
    if trial.fitted is not None:
        factor = factorize(hessian_of(trial.fitted).div_(scales).div_(scales[:, None]), *schemes)
    errors = torch.stack([_rounded(rows * scales, scheme, factor) / scales - rows for scheme in schemes])
    losses = []
    for own, missed, weights in zip(
        trial.rows, errors.split(list(map(len, trial.rows)), 1), trial.token_weights, strict=True
    ):
        squares = (missed @ tested.T).square_()
        if weights is None:
            kl = _USUAL_SENSITIVITY * len(tested) * squares.sum((1, 2)) / (own @ tested.T).square().sum()
        else:
            kl = (squares @ weights / own.square().sum(1).clamp(min=1e-30)).mean(1) / 2
        losses.append(dict(zip(schemes, kl.nan_to_num().tolist(), strict=True)))
    return losses


def _rounded(rows: Tensor, scheme: Scheme, factor: Factor | None) -> Tensor:
    effort = EFFORTS["fast"].grids
    if factor is None:
        return round_to_nearest(rows, scheme).dequantize()
    if isinstance(scheme, GgmlScheme):  # Packing so few rows would take longer than rounding them.
        return round_rows(rows, scheme, effort, factor).values.to(rows.device)
    return gptq(rows, factor, scheme, effort).dequantize()
