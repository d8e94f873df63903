"""A checkpoint's weights in the form that the native packer takes."""

from collections.abc import Sequence

from torch import Tensor

from quantui.core.weights import QuantizedWeight
from quantui.formats.reader import Checkpoint
from quantui.models.tensors import read_linear


def native_linear(checkpoint: Checkpoint, module: str, shape: Sequence[int]) -> QuantizedWeight | Tensor:
    return read_linear(checkpoint, module, shape)
