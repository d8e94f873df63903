"""The native kernels between torch's own operations, for calibration."""

import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import nn

from quantui.backends.kernels import Engine
from quantui.backends.library import native_library
from quantui.backends.packing import Packer
from quantui.backends.registry import fastest_native
from quantui.core.weights import QuantizedWeight

# Beside wider weights' error, that of int8 activations would no longer be small.
_WIDEST_BITS = 4


def torch_engine(device: torch.device) -> Engine | None:
    """An engine on torch's threads, if there is one for this device."""
    if device.type != "cpu" or isinstance(library := native_library(), str) or not (path := fastest_native()):
        return None
    return Engine(library, path, torch.get_num_threads(), borrow_threads=True)


@contextmanager
def on_kernels(linears: Mapping[str, nn.Linear], weights: Mapping[str, QuantizedWeight]) -> Iterator[None]:
    """Meanwhile, linears that hold these weights' values run on the integer kernels, about three times as fast."""
    engine = torch_engine(next(iter(linears.values())).weight.device)
    if engine is None or any(weight.scheme.bits > _WIDEST_BITS for weight in weights.values()):
        yield
        return
    packer = Packer(engine)
    try:
        for name, linear in linears.items():
            vars(linear)["forward"] = functools.partial(engine.linear, packer.matrix(weights[name], linear.bias))
        yield
    finally:
        for linear in linears.values():
            vars(linear).pop("forward", None)
