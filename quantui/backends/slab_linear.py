"""The `torch` backend's linear: float32, with each weight widened only while it is in use."""

import torch
from torch import Tensor, nn

from quantui.core.weights import QuantizedWeight

_SLAB_WEIGHTS = 1 << 19  # Widened at a time: few enough to stay in the CPU's cache.


class SlabLinear(nn.Module):
    def __init__(self, weight: QuantizedWeight | Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self._rows, columns = weight.shape
        self._step = max(16, _SLAB_WEIGHTS // columns)
        self._bias = bias
        self._weight = _Codes(weight) if isinstance(weight, QuantizedWeight) else weight

    def forward(self, inputs: Tensor) -> Tensor:
        slabs = (self._weight[row : row + self._step].float() for row in range(0, self._rows, self._step))
        outputs = torch.cat([nn.functional.linear(inputs, slab) for slab in slabs], dim=-1)
        return outputs if self._bias is None else outputs + self._bias


class _Codes:
    """A quantized weight that widens quickly: narrow codes lie with a group's two halves in a byte's two nibbles."""

    def __init__(self, weight: QuantizedWeight) -> None:
        self._scheme, self._scales, self._zeros = weight.int_scheme, weight.scales[..., None], weight.zeros
        self._bytes = weight.codes().unflatten(1, (-1, weight.scheme.group_size))
        if weight.scheme.bits <= 4:
            low, high = self._bytes.chunk(2, dim=-1)
            self._bytes = low | high << 4

    def __getitem__(self, rows: slice) -> Tensor:
        stored = self._bytes[rows]
        codes = torch.cat([stored & 15, stored >> 4], dim=-1) if self._scheme.bits <= 4 else stored
        zeros = self._scheme.mid_code if self._zeros is None else self._zeros[rows, :, None].float()
        return codes.float().sub_(zeros).mul_(self._scales[rows]).flatten(1)
