"""Measures what rounding each set of linears costs, so that a size target can be shared out among them."""

from collections.abc import Callable
from itertools import chain

from torch import Tensor

from quantui.calibration.activations import Activations
from quantui.hardware.devices import using_gpu
from quantui.methods.quantizer import Quantizer
from quantui.pipeline.sensitivity import Sensitivities

_FLOATS = "measured"


@using_gpu()
def measure_losses(
    trial: Quantizer, windows: Tensor, sensitivities: Sensitivities, step: Callable[[], None]
) -> dict[tuple[str, ...], float]:
    """The KL that each set adds when `trial` quantizes it, to second order. `windows` are those of the gradients.

    A family that has no backward pass gets the squared relative error of its hidden states instead.
    It saves its place after each block, and goes on from there. It calls `step` for the blocks that it skips too.
    """
    model, store, saved = trial.context.model, trial.context.store, sensitivities.file("trial")
    done, losses = 0, {}
    if saved.exists():
        done, losses = saved.notes["blocks"], {tuple(linears): loss for linears, loss in saved.notes["losses"]}
        trial.restore_streams(lambda name, number: saved[f"{name}.{number}"])
        stream = Activations(store, (saved[f"{_FLOATS}.{number}"] for number in range(len(windows))))
    else:
        stream = Activations(store, (model.embed(window[None]) for window in windows))
    for index in range(model.spec.blocks):
        gradients = [sensitivities.output_gradients.get((index, number)) for number in model.sublayers(index)]
        if index >= done:
            for place, gradient in enumerate(gradients):
                sublayer = model.load(index, place)
                original = Activations(store, map(sublayer, stream))
                previous = Activations(store, original)
                for quantized in trial.quantize(sublayer):
                    loss = 0.0
                    for number, output in enumerate(map(sublayer, stream)):
                        slope = gradient[number] if gradient else None
                        loss += _loss(output - previous[number], original[number], slope)
                        previous[number] = output
                    losses[tuple(quantized)] = loss / 2 / windows.numel()
                stream.clear()
                previous.clear()
                stream = original
                del sublayer
            streams = chain(trial.export_streams(), ((_FLOATS, *each) for each in enumerate(stream)))
            notes = {"blocks": index + 1, "losses": list(losses.items())}
            saved.write_named(((f"{name}.{number}", batch) for name, number, batch in streams), notes)
        for spent in filter(None, gradients):
            spent.clear()
        step()
    stream.clear()
    return losses


def _loss(error: Tensor, original: Tensor, gradient: Tensor | None) -> float:
    if gradient is None:
        return float((error.square().sum(-1) / original.square().sum(-1).clamp(min=1e-30)).sum())
    return float((error * gradient).sum(-1).square().sum())
