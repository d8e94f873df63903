"""A GGUF file's table of contents. The `gguf` package's reader takes seconds over the vocabulary, which this skips."""

import math
import mmap
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quantui.checkpoint.gguf.names import from_gguf_name
from quantui.checkpoint.headers import TensorInfo
from quantui.errors import QuantUIError

SUFFIX = ".gguf"
ALIGNMENT = 32
_STRING, _ARRAY = 8, 9
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class Header:
    architecture: str
    head_size: int
    tensors: dict[str, TensorInfo]
    """Under transformers' names, as are the offsets."""
    offsets: dict[str, int]


class _Cursor:
    def __init__(self, data: mmap.mmap) -> None:
        self._data, self.position = data, 0

    def take(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{layout}", self._data, self.position)
        self.position += struct.calcsize(f"<{layout}")
        return values

    def text(self) -> str:
        return self.take(f"{self.take('Q')[0]}s")[0].decode(errors="replace")

    def value(self) -> Any:
        """None for an array."""
        (kind,) = self.take("I")
        if kind != _ARRAY:
            return self.text() if kind == _STRING else self.take(_SCALARS[kind])[0]
        kind, count = self.take("IQ")
        if kind != _STRING:
            self.position += count * struct.calcsize(_SCALARS[kind])
        for _ in range(count if kind == _STRING else 0):
            self.position += _LENGTH.size + _LENGTH.unpack_from(self._data, self.position)[0]
        return None


def read_gguf_header(path: Path) -> Header:
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return _parse(_Cursor(data), path.name, len(data))
    except OSError as error:
        raise QuantUIError(f"{path} cannot be read ({error.strerror}). Copy it again.") from error
    except (struct.error, ValueError, LookupError, TypeError, ArithmeticError) as error:
        raise QuantUIError(f"{path} is damaged or cut short. Copy it again, or quantize the original.") from error


def _parse(cursor: _Cursor, file: str, size: int) -> Header:
    from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

    magic, version, tensor_count, value_count = cursor.take("4sIQQ")
    if (magic, version) != (b"GGUF", 3):
        raise ValueError("not GGUF of version 3")
    values = {cursor.text(): cursor.value() for _ in range(value_count)}
    tensors, offsets = {}, {}
    for _ in range(tensor_count):
        name = from_gguf_name(cursor.text())
        *sides, number, offset = cursor.take(f"{cursor.take('I')[0]}QIQ")
        kind = GGMLQuantizationType(number)
        weights, block_bytes = GGML_QUANT_SIZES[kind]
        if name:
            tensors[name] = TensorInfo(kind.name, tuple(sides[::-1]), math.prod(sides) // weights * block_bytes, file)
            offsets[name] = offset
    start = cursor.position + -cursor.position % values.get("general.alignment", ALIGNMENT)
    if max(start + offsets[name] + tensors[name].nbytes for name in tensors) > size:
        raise ValueError("cut short")
    own = values["general.architecture"]
    usual = values[f"{own}.embedding_length"] // values[f"{own}.attention.head_count"]
    head_size = values.get(f"{own}.attention.key_length", usual)
    return Header(own, head_size, tensors, {name: start + offset for name, offset in offsets.items()})
