"""Tensors read from a checkpoint, checked against the shapes that its config promises."""

from collections.abc import Sequence

from torch import Tensor

from quantui.checkpoint.reader import Checkpoint
from quantui.errors import QuantUIError
from quantui.families.layout import EMBEDDING, HEAD
from quantui.weights import QuantizedWeight

_REMEDY = "Download or quantize the model again."


def read_tensor(checkpoint: Checkpoint, name: str, shape: Sequence[int]) -> Tensor:
    if name not in checkpoint.tensors:
        raise QuantUIError(f"The model has no tensor {name}. {_REMEDY}")
    tensor = checkpoint.tensor(name)
    _require_shape(name, tensor.shape, shape)
    return tensor


def read_linear(checkpoint: Checkpoint, name: str, shape: Sequence[int]) -> QuantizedWeight | Tensor:
    weight = checkpoint.linear(name)
    _require_shape(name, weight.shape, shape)
    return weight


def read_bias(checkpoint: Checkpoint, module: str, rows: int) -> Tensor | None:
    return read_tensor(checkpoint, f"{module}.bias", (rows,)) if f"{module}.bias" in checkpoint.tensors else None


def head_name(checkpoint: Checkpoint) -> str:
    stored = any(name.startswith(f"{HEAD}.") for name in checkpoint.tensors)
    return HEAD if stored or not checkpoint.config.get("tie_word_embeddings") else EMBEDDING


def _require_shape(name: str, found: Sequence[int], expected: Sequence[int]) -> None:
    if list(found) != list(expected):
        raise QuantUIError(f"{name} has the shape {list(found)}, but config.json implies {list(expected)}. {_REMEDY}")
