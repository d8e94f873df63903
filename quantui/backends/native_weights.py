"""A checkpoint's weights in the form that the native packer takes."""

from collections.abc import Sequence

from torch import Tensor

from quantui.core.weights import QuantizedWeight
from quantui.formats.reader import Checkpoint
from quantui.models.running_types import NATIVE_BLOCK_BYTES
from quantui.models.tensors import require_shape, to_run


def native_linear(checkpoint: Checkpoint, module: str, shape: Sequence[int]) -> QuantizedWeight | Tensor:
    weight = checkpoint.linear_as_stored(module)
    require_shape(module, weight.shape, shape)
    return to_pack(checkpoint, module, weight)


def to_pack(checkpoint: Checkpoint, module: str, weight: QuantizedWeight | Tensor) -> QuantizedWeight | Tensor:
    """A GGUF type stays in its blocks, unless the `gguf` package has learnt it since the kernels were written."""
    if isinstance(weight, QuantizedWeight) and str(weight.scheme) in NATIVE_BLOCK_BYTES:
        return weight
    return to_run(checkpoint, module, weight)
