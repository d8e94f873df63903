"""safetensors' names for the float types that a source may have."""

import torch

from quantui.checkpoint.headers import TensorInfo

_FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


def stored_dtype(tensor: TensorInfo) -> torch.dtype:
    return _FLOATS[tensor.dtype]
