"""A checkpoint's weights in the form that the native packer takes."""

from collections.abc import Sequence

from torch import Tensor

from quantui.core.weights import QuantizedWeight
from quantui.formats.reader import Checkpoint
from quantui.models.running_types import BLOCKS_RUN_AS, NATIVE_BLOCK_BYTES
from quantui.models.tensors import in_bytes, require_shape, to_run


def native_linear(checkpoint: Checkpoint, module: str, shape: Sequence[int]) -> QuantizedWeight | Tensor:
    weight = checkpoint.linear_as_stored(module)
    require_shape(module, weight.shape, shape)
    return to_pack(checkpoint, module, weight)


def to_pack(checkpoint: Checkpoint, module: str, weight: QuantizedWeight | Tensor) -> QuantizedWeight | Tensor:
    """A GGUF type stays in its blocks. One that had to be made dense, or that has no kernel, is rounded to 8 bits."""
    if isinstance(weight, QuantizedWeight):
        return weight if str(weight.scheme) in NATIVE_BLOCK_BYTES else to_run(checkpoint, module, weight)
    if checkpoint.block_type(f"{module}.weight") and weight.shape[1] % BLOCKS_RUN_AS.group_size == 0:
        return in_bytes(weight)
    return to_run(checkpoint, module, weight)
