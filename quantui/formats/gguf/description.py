"""Everything in a GGUF file but the tensors' values, and the room that it takes."""

from dataclasses import dataclass
from typing import Any

from quantui.formats.gguf.header import ALIGNMENT

_TENSOR_ENTRY_BYTES = 68  # At most.
_OPENING_BYTES = 192  # At most: the counts, the three keys that the writer adds and the padding.


@dataclass(frozen=True)
class Description:
    name: str
    """For the file."""
    architecture: str
    head_size: int
    keys: dict[str, Any]
    tensors: frozenset[str]
    """The tensors that llama.cpp will use, under transformers' names."""
    rope_factors: list[float]
    modelfile_settings: str
    warnings: list[str]

    @property
    def nbytes(self) -> int:
        keys = sum(_value_bytes(key) + 4 + _value_bytes(value) for key, value in self.keys.items())
        return _OPENING_BYTES + keys + (tensor_bytes(4 * len(self.rope_factors)) if self.rope_factors else 0)


def tensor_bytes(data_bytes: int) -> int:
    return _TENSOR_ENTRY_BYTES + data_bytes + -data_bytes % ALIGNMENT


def _value_bytes(value: object) -> int:
    if isinstance(value, list):
        return 12 + sum(map(_value_bytes, value))
    return 8 + len(value.encode()) if isinstance(value, str) else 4
