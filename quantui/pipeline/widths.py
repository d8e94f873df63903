"""Measures what rounding each set of linears costs, so that a size target can be shared out among them."""

from collections.abc import Callable

from torch import Tensor

from quantui.activations import Activations
from quantui.devices import using_gpu
from quantui.pipeline.method import Rounding
from quantui.pipeline.sensitivity import Sensitivities


@using_gpu()
def measure_losses(
    trial: Rounding, windows: Tensor, sensitivities: Sensitivities, step: Callable[[], None]
) -> dict[tuple[str, ...], float]:
    """The KL that each set adds when `trial` quantizes it, to second order. `windows` are those of the gradients.

    A family that has no backward pass gets the squared relative error of its hidden states instead.
    """
    model, store = trial.setting.model, trial.setting.store
    stream = Activations(store, (model.embed(window[None]) for window in windows))
    losses = {}
    for index in range(model.architecture.blocks):
        for layout in model.layouts(index):
            branch, gradients = model.branch(index, layout), sensitivities.output_gradients.get((index, layout))
            original = Activations(store, map(branch, stream))
            previous = Activations(store, original)
            for quantized in trial.quantize(index, branch):
                loss = 0.0
                for number, output in enumerate(map(branch, stream)):
                    loss += _loss(
                        output - previous[number], original[number], None if gradients is None else gradients[number]
                    )
                    previous[number] = output
                losses[tuple(quantized)] = loss / 2 / windows.numel()
            stream.clear()
            previous.clear()
            if gradients is not None:
                gradients.clear()
            stream = original
            del branch
        step()
    stream.clear()
    return losses


def _loss(error: Tensor, original: Tensor, gradient: Tensor | None) -> float:
    if gradient is None:
        return float((error.square().sum(-1) / original.square().sum(-1).clamp(min=1e-30)).sum())
    return float((error * gradient).sum(-1).square().sum())
