"""A GGUF file's keys and table of contents, checked.

The `gguf` package's reader takes seconds over the vocabulary, believes every count, and needs the whole file on disk.
"""

import math
import struct
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

from quantui.core.errors import QuantUIError
from quantui.sources.headers import TensorInfo, damaged, is_count, opened

SUFFIX = ".gguf"
ALIGNMENT = 32
LEGACY_BLOCK = 32
"""The weights in a block of Q4_0 and its kin."""
_MAGIC, _VERSIONS = b"GGUF", (2, 3)
_STRING, _ARRAY = 8, 9
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_LENGTH = struct.Struct("<Q")
_VOCABULARY = {f"tokenizer.ggml.{name}" for name in ("tokens", "token_type", "scores", "merges")}
# Several times what any model has.
_MAX_BYTES, _MAX_ENTRIES, _MAX_ITEMS, _MAX_AXES = 100_000_000, 1 << 17, 1 << 22, 4
_LEAST_READ, _MOST_READ_AHEAD = 1 << 16, 1 << 21


@dataclass(frozen=True)
class GgufHeader:
    keys: dict[str, Any]
    """The vocabulary's arrays are None, unless they were asked for."""
    tensors: dict[str, TensorInfo]
    """Under GGUF's names, with torch's order of axes."""
    length: int
    """In bytes, without the padding that follows it."""
    digest: str

    @property
    def architecture(self) -> str:
        """Only the first part of a split file has one."""
        return str(self.keys.get("general.architecture", ""))


def starts_as_gguf(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC


def read_gguf_header(path: Path, vocabulary: bool = False) -> GgufHeader:
    with opened(path) as (file, size):
        return gguf_contents(file, size, path.name, str(path), vocabulary)


def gguf_contents(file: BinaryIO, size: int, name: str, label: str, vocabulary: bool = False) -> GgufHeader:
    """`label` is what messages call the file."""
    cursor = _Cursor(file, size, label)
    magic, version, tensor_count, key_count = cursor.take("4sIQQ")
    _check_version(magic, version, label)
    keys: dict[str, Any] = {}
    for _ in range(cursor.count(key_count, _MAX_ENTRIES, "keys")):
        if (key := cursor.text()) in keys:
            raise damaged(label, f"it has the key {key!r:.80} twice")
        keys[key] = cursor.value(skip_array=key in _VOCABULARY and not vocabulary)
    tensors: dict[str, TensorInfo] = {}
    for _ in range(cursor.count(tensor_count, _MAX_ENTRIES, "tensors")):
        if (tensor := cursor.text()) in tensors or not (tensor.isprintable() and 0 < len(tensor) < 200):
            raise damaged(label, f"{tensor!r:.80} cannot be a tensor's name, or is that of two")
        *sides, number, offset = cursor.take(f"{cursor.count(cursor.take('I')[0], _MAX_AXES, 'axes')}QIQ")
        tensors[tensor] = _described(tensor, tuple(sides[::-1]), number, offset, name, label)
    alignment = keys.get("general.alignment", ALIGNMENT)
    if not is_count(alignment) or alignment.bit_count() != 1:
        raise damaged(label, f"its alignment is {alignment!r:.40}")
    placed = _placed(tensors, cursor.position + -cursor.position % alignment, alignment, size, label)
    return GgufHeader(keys, placed, cursor.position, cursor.digest())


def _check_version(magic: bytes, version: int, label: str) -> None:
    if magic != _MAGIC:
        raise damaged(label, "it does not start as a GGUF file does")
    if int.from_bytes(version.to_bytes(4, "little"), "big") in _VERSIONS:
        raise QuantUIError(f"{label} is for big-endian machines. Choose the usual, little-endian copy.")
    if version not in _VERSIONS:
        raise QuantUIError(f"{label} is GGUF of version {version}, and QuantUI reads 2 and 3. Choose another copy.")


def _described(name: str, shape: tuple[int, ...], number: int, offset: int, file: str, label: str) -> TensorInfo:
    import gguf

    kind = next((kind for kind in gguf.GGML_QUANT_SIZES if kind == number), None)
    weights, block_bytes = (0, 0) if kind is None else gguf.GGML_QUANT_SIZES[kind]
    if kind is None or (weights > 1 and not hasattr(gguf.quants, kind.name)):
        raise QuantUIError(
            f"In {label}, {name} has the type {number if kind is None else kind.name}, which the installed `gguf` "
            "package does not decode. Upgrade that package, or choose a file of another type."
        )
    if not shape or not all(shape) or shape[-1] % weights:
        raise damaged(label, f"{name} is {list(shape)}, which is not whole blocks of {kind.name}")
    return TensorInfo(kind.name, shape, math.prod(shape) // weights * block_bytes, file, offset, in_blocks=weights > 1)


def _placed(tensors: dict[str, TensorInfo], start: int, alignment: int, size: int, label: str) -> dict[str, TensorInfo]:
    """With offsets that count from the file's start."""
    end = 0
    for offset, name in sorted((info.offset or 0, name) for name, info in tensors.items()):
        if offset != end + -end % alignment:
            raise damaged(label, f"{name} does not start where the tensor before it ends")
        if start + (end := offset + tensors[name].nbytes) > size:
            raise damaged(label, f"it ends inside {name}")
    return {name: replace(info, offset=start + (info.offset or 0)) for name, info in tensors.items()}


class _Cursor:
    """Reads little more than it is asked for, since the file may be on the Hub."""

    def __init__(self, file: BinaryIO, size: int, label: str) -> None:
        self._file, self._size, self._label = file, size, label
        self._data, self.position = bytearray(), 0

    def digest(self) -> str:
        return xxhash.xxh3_128_hexdigest(self._data[: self.position])

    def count(self, count: int, most: int, what: str) -> int:
        if count > most:
            raise damaged(self._label, f"its header counts {count:,} {what}")
        return count

    def take(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack_from(f"<{layout}", self._data, self._advance(struct.calcsize(f"<{layout}")))

    def text(self) -> str:
        start = self._pass_text()
        return self._data[start : self.position].decode(errors="backslashreplace")

    def value(self, skip_array: bool) -> Any:
        (kind,) = self.take("I")
        if kind != _ARRAY:
            return self._values(kind, 1)[0]
        kind, count = self.take("IQ")
        self.count(count, _MAX_ITEMS, "items in a list")
        if not skip_array:
            return self._values(kind, count)
        if kind != _STRING:
            self._advance(count * struct.calcsize(self._layout(kind)))
        for _ in range(count if kind == _STRING else 0):
            self._pass_text()
        return None

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return [self.text() for _ in range(count)]
        return list(self.take(f"{count}{self._layout(kind)}"))

    def _layout(self, kind: int) -> str:
        if kind not in _SCALARS:
            raise damaged(self._label, f"a key has a value of type {kind}")
        return _SCALARS[kind]

    def _pass_text(self) -> int:
        return self._advance(_LENGTH.unpack_from(self._data, self._advance(_LENGTH.size))[0])

    def _advance(self, count: int) -> int:
        """Where the next `count` bytes start."""
        start, held = self.position, len(self._data)
        self.position = end = start + count
        if end > held:
            if end <= min(self._size, _MAX_BYTES):
                self._data += self._file.read(max(end - held, _LEAST_READ, min(held, _MOST_READ_AHEAD)))
            if end > len(self._data):
                raise damaged(self._label, "it has no whole GGUF header")
        return start
