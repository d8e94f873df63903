"""Tensors read from a checkpoint, checked against the shapes that its config promises."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from quantui.core.errors import QuantUIError
from quantui.core.ggml_types import GgmlScheme
from quantui.core.weights import QuantizedWeight, rows_of
from quantui.formats.reader import Checkpoint
from quantui.models.running_types import BLOCKS_RUN_AS

_REMEDY = "Download or quantize the model again."
_LARGEST_HALF = 65_504
_WIDENED_AT_ONCE = 1 << 19


def read_tensor(checkpoint: Checkpoint, name: str, shape: Sequence[int]) -> Tensor:
    if name not in checkpoint.tensors and not checkpoint.encodes(name):
        raise QuantUIError(f"The model has no tensor {name}. {_REMEDY}")
    tensor = checkpoint.tensor(name)
    require_shape(name, tensor.shape, shape)
    return _narrowed(tensor) if checkpoint.encodes(name) else tensor


def read_linear(checkpoint: Checkpoint, name: str, shape: Sequence[int]) -> QuantizedWeight | Tensor:
    weight = checkpoint.linear(name)
    require_shape(name, weight.shape, shape)
    return to_run(checkpoint, name, weight)


def to_run(checkpoint: Checkpoint, module: str, weight: QuantizedWeight | Tensor) -> QuantizedWeight | Tensor:
    """A module's weight in a form that every backend takes."""
    if isinstance(weight, Tensor):
        return _narrowed(weight) if checkpoint.encodes(f"{module}.weight") else weight
    if isinstance(weight.scheme, GgmlScheme):
        weight = in_bytes(weight)
        checkpoint.require_finite(module, weight.scales)
    return weight


def _narrowed(tensor: Tensor) -> Tensor:
    """What had to be made dense is held in fp16, as these formats' own kernels compute it, unless it would overflow."""
    return tensor.half() if max(map(abs, tensor.aminmax())) <= _LARGEST_HALF else tensor


def in_bytes(weight: QuantizedWeight | Tensor) -> QuantizedWeight:
    """Rounded to 8 bits, some rows at a time. Beside the type's own error, this one's is small."""
    (rows, columns), size = weight.shape, BLOCKS_RUN_AS.group_size
    codes, scales = torch.empty(rows, columns // size, size, dtype=torch.uint8), torch.empty(rows, columns // size)
    step = max(1, _WIDENED_AT_ONCE // columns)
    for some in (slice(first, first + step) for first in range(0, rows, step)):
        groups = rows_of(weight, some).unflatten(1, (-1, size))
        # Nudged, so that fp16 rounds it up: no code then overflows, and no scale is zero.
        scales[some] = (groups.abs().amax(-1) * ((1 + 2**-10) / 127) + 2**-24).half()
        codes[some] = groups.div(scales[some, :, None]).round_().add_(BLOCKS_RUN_AS.mid_code)
    return QuantizedWeight(BLOCKS_RUN_AS, codes.flatten(1).view(torch.int32), scales)


def row_reader(checkpoint: Checkpoint, module: str, shape: tuple[int, int]) -> Callable[[list[int]], Tensor]:
    """Gives some tokens' rows of a table in float32. The others stay in their file, and a GGUF's in their blocks."""
    if (info := checkpoint.tensors.get(f"{module}.weight")) and info.in_blocks:
        require_shape(module, info.shape, shape)
        return lambda tokens: checkpoint.rows(module, torch.tensor(tokens, dtype=torch.long))
    table = read_tensor(checkpoint, f"{module}.weight", shape)
    return lambda tokens: table[tokens].float()


def read_bias(checkpoint: Checkpoint, module: str, rows: int) -> Tensor | None:
    return read_tensor(checkpoint, f"{module}.bias", (rows,)) if f"{module}.bias" in checkpoint.tensors else None


def require_shape(name: str, found: Sequence[int], expected: Sequence[int]) -> None:
    if list(found) != list(expected):
        raise QuantUIError(f"{name} has the shape {list(found)}, but config.json implies {list(expected)}. {_REMEDY}")
