"""A GGUF file's table of contents. The `gguf` package's reader takes seconds over the vocabulary, which this skips."""

import math
import mmap
import struct
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from quantui.sources.gguf_layout import from_gguf_name
from quantui.sources.headers import MAX_DIMENSIONS, TensorInfo, damaged, opened

SUFFIX = ".gguf"
ALIGNMENT = 32
LEGACY_BLOCK = 32
"""The weights in a block of Q4_0 and its kin."""
_STRING, _ARRAY = 8, 9
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class GgufHeader:
    architecture: str
    head_size: int
    tensors: dict[str, TensorInfo]
    """Under transformers' names."""
    other_tensors: frozenset[str]
    """Those that transformers has no name for."""
    keys: dict[str, Any]
    """None stands for an array."""
    length: int
    """In bytes, without the padding that follows it."""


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


def read_gguf_header(path: Path) -> GgufHeader:
    try:
        with opened(path) as (file, _), mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return _parse(_Cursor(data), path, len(data))
    except (struct.error, ValueError, LookupError, TypeError, ArithmeticError) as error:
        raise damaged(str(path), "it has no whole GGUF header") from error


def _parse(cursor: _Cursor, path: Path, size: int) -> GgufHeader:
    from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

    magic, version, tensor_count, value_count = cursor.take("4sIQQ")
    if (magic, version) != (b"GGUF", 3):
        raise ValueError("not GGUF of version 3")
    values = {cursor.text(): cursor.value() for _ in range(value_count)}
    own, tensors, offsets, others = values["general.architecture"], {}, {}, set()
    for _ in range(tensor_count):
        name = from_gguf_name(stored := cursor.text(), own)
        *sides, number, offset = cursor.take(f"{min(cursor.take('I')[0], MAX_DIMENSIONS)}QIQ")
        kind = GGMLQuantizationType(number)
        weights, block_bytes = GGML_QUANT_SIZES[kind]
        if not sides or not all(sides) or sides[0] % weights or (weights > 1 and len(sides) < 2):
            raise ValueError("not whole blocks")
        if name:
            tensors[name] = TensorInfo(
                kind.name, tuple(sides[::-1]), math.prod(sides) // weights * block_bytes, path.name
            )
            offsets[name] = offset
        else:
            others.add(stored)
    start = cursor.position + -cursor.position % values.get("general.alignment", ALIGNMENT)
    for name in tensors:
        if start + offsets[name] + tensors[name].nbytes > size:
            raise damaged(str(path), f"it ends inside {name}")
    usual = values[f"{own}.embedding_length"] // values[f"{own}.attention.head_count"]
    head_size = values.get(f"{own}.attention.key_length", usual)
    if type(head_size) is not int or type(start) is not int or head_size < 1 or start < cursor.position:
        raise ValueError("not a size")
    placed = {name: replace(info, offset=start + offsets[name]) for name, info in tensors.items()}
    return GgufHeader(own, head_size, placed, frozenset(others), values, cursor.position)
