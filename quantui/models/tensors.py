"""Tensors read from a checkpoint, checked against the shapes that its config promises."""

from collections.abc import Sequence

from torch import Tensor

from quantui.core.errors import QuantUIError
from quantui.core.weights import QuantizedWeight
from quantui.formats.reader import Checkpoint
from quantui.models.layout import EMBEDDING, HEAD

_REMEDY = "Download or quantize the model again."
_LARGEST_HALF = 65_504


def read_tensor(checkpoint: Checkpoint, name: str, shape: Sequence[int]) -> Tensor:
    if name not in checkpoint.tensors and not checkpoint.encodes(name):
        raise QuantUIError(f"The model has no tensor {name}. {_REMEDY}")
    tensor = checkpoint.tensor(name)
    require_shape(name, tensor.shape, shape)
    return to_run(tensor, checkpoint.encodes(name))


def read_linear(checkpoint: Checkpoint, name: str, shape: Sequence[int]) -> QuantizedWeight | Tensor:
    weight = checkpoint.linear(name)
    require_shape(name, weight.shape, shape)
    return weight if isinstance(weight, QuantizedWeight) else to_run(weight, checkpoint.encodes(f"{name}.weight"))


def to_run(tensor: Tensor, decoded: bool) -> Tensor:
    """What had to be made dense is held in fp16, as these formats' own kernels compute it, unless it would overflow."""
    return tensor.half() if decoded and max(map(abs, tensor.aminmax())) <= _LARGEST_HALF else tensor


def read_bias(checkpoint: Checkpoint, module: str, rows: int) -> Tensor | None:
    return read_tensor(checkpoint, f"{module}.bias", (rows,)) if f"{module}.bias" in checkpoint.tensors else None


def head_name(checkpoint: Checkpoint) -> str:
    stored = any(name.startswith(f"{HEAD}.") for name in checkpoint.tensors)
    return HEAD if stored or not checkpoint.config.get("tie_word_embeddings") else EMBEDDING


def require_shape(name: str, found: Sequence[int], expected: Sequence[int]) -> None:
    if list(found) != list(expected):
        raise QuantUIError(f"{name} has the shape {list(found)}, but config.json implies {list(expected)}. {_REMEDY}")
