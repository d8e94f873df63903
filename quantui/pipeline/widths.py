"""Measures what rounding each set of linears costs, so that a size target can be shared out among them."""

from collections.abc import Callable

from torch import Tensor

from quantui.activations import Activations
from quantui.devices import using_gpu
from quantui.families.layout import BRANCHES
from quantui.pipeline.method import Rounding
from quantui.pipeline.sensitivity import Sensitivities


@using_gpu()
def measure_losses(
    trial: Rounding, windows: Tensor, sensitivities: Sensitivities, step: Callable[[], None]
) -> dict[tuple[str, ...], float]:
    """The KL that each set adds when `trial` quantizes it, to second order. `windows` are those of the gradients."""
    model, store = trial.setting.model, trial.setting.store
    stream = Activations(store, (model.embed(window[None]) for window in windows))
    losses = {}
    for index in range(model.architecture.blocks):
        for layout in BRANCHES:
            branch, gradients = model.branch(index, layout), sensitivities.output_gradients[index, layout]
            original = Activations(store, map(branch, stream))
            previous = Activations(store, original)
            for quantized in trial.quantize(index, branch):
                loss = 0.0
                for number, output in enumerate(map(branch, stream)):
                    loss += float(((output - previous[number]) * gradients[number]).sum(-1).square().sum())
                    previous[number] = output
                losses[tuple(quantized)] = loss / 2 / windows.numel()
            for spent in (stream, previous, gradients):
                spent.clear()
            stream = original
            del branch
        step()
    stream.clear()
    return losses
