"""Values with tensors in them, packed for Ray's object store."""

import io
import pickle
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

CPU = torch.device("cpu")


@dataclass(frozen=True)
class Payload:
    """A value with its tensors taken out as arrays, which Ray moves without pickling.

    A pickled tensor would bring the whole of the storage that it views, and the name of its sender's GPU.
    """

    pickled: bytes
    arrays: list[np.ndarray]

    @classmethod
    def of(cls, value: object) -> "Payload":
        file, arrays = io.BytesIO(), list[np.ndarray]()

        class TensorPickler(pickle.Pickler):
            def persistent_id(self, each: object) -> object:
                if not isinstance(each, Tensor):
                    return None
                arrays.append(_bytes_of(each.detach().cpu().contiguous()))
                return len(arrays) - 1, each.dtype, tuple(each.shape)

        TensorPickler(file).dump(value)
        return cls(file.getvalue(), arrays)

    def load(self, device: torch.device = CPU) -> Any:
        arrays = self.arrays

        class TensorUnpickler(pickle.Unpickler):
            def persistent_load(self, label: Any) -> Tensor:
                number, dtype, shape = label
                tensor = torch.empty(shape, dtype=dtype)
                _bytes_of(tensor)[:] = arrays[number]
                return tensor.to(device)

        return TensorUnpickler(io.BytesIO(self.pickled)).load()


def _bytes_of(tensor: Tensor) -> np.ndarray:
    # A tensor of one element counts as contiguous whatever its stride, which a view as bytes would refuse.
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy()
