"""What a `torch.save` file holds, found without torch and from a few kilobytes of it.

Nothing that its pickle names is imported or called: the unpickler hands out descriptions in their place. The values
are left to torch's weights-only loader, so a file has to pass both.
"""

import io
import math
import pickle
import pickletools
import re
import struct
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, ClassVar

from quantui.core.errors import QuantUIError
from quantui.sources.headers import ITEM_BYTES, TensorInfo, damaged, is_count, is_shape, opened

SUFFIXES = (".bin", ".pt", ".pth")
_ZIP_MARK = b"PK\x03\x04"
_MAX_PICKLE_BYTES = 32_000_000
_OLD_PICKLE_BYTES = 4_000_000
_OLD_MAGIC = 0x1950A86A20F9469CFC6C
_TYPES = {
    "torch BFloat16Storage": "BF16",
    "torch HalfStorage": "F16",
    "torch FloatStorage": "F32",
    "torch DoubleStorage": "F64",
    "torch BoolStorage": "BOOL",
    "torch ByteStorage": "U8",
    "torch CharStorage": "I8",
    "torch ShortStorage": "I16",
    "torch IntStorage": "I32",
    "torch LongStorage": "I64",
    "torch.storage UntypedStorage": "U8",
    "torch float8_e4m3fn": "F8_E4M3",
    "torch float8_e5m2": "F8_E5M2",
}
# What torch.save writes for a state dict.
_OPCODES = re.compile(
    r"PROTO|STOP|GLOBAL|REDUCE|MARK|NONE|NEW(TRUE|FALSE)|BIN(INT.?|FLOAT|UNICODE|PERSID)|LONG1|SHORT_BINSTRING"
    r"|(LONG_)?BIN(PUT|GET)|TUPLE.?|EMPTY_(LIST|TUPLE)|APPENDS?|SETITEMS?"
)
_DAMAGE: tuple[type[Exception], ...] = (zipfile.BadZipFile, pickle.UnpicklingError, struct.error, EOFError)
_DAMAGE += (ValueError, LookupError, TypeError, AttributeError, RuntimeError)


class _NotWeightsError(Exception):
    pass


@dataclass(frozen=True)
class _Storage:
    key: str
    dtype: str
    nbytes: int


@dataclass(frozen=True)
class _Tensor:
    storage: _Storage
    dtype: str
    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]

    @property
    def fits(self) -> bool:
        if not (is_count(self.start) and is_shape(self.shape) and is_shape(self.strides)):
            return False
        last = self.start + sum((side - 1) * step for side, step in zip(self.shape, self.strides, strict=True))
        return not self.nbytes or max(self.nbytes, (last + 1) * ITEM_BYTES[self.dtype]) <= self.storage.nbytes


def pickled_contents(file: BinaryIO, size: int, name: str, label: str) -> dict[str, TensorInfo]:
    """The names of one shared tensor get equal descriptions."""
    try:
        zipped = file.read(len(_ZIP_MARK)) == _ZIP_MARK
        file.seek(0)
        tensors, stored = _zipped(file) if zipped else _old_layout(file, size)
        for tensor, found in tensors.items():
            if not found.fits or stored.get(found.storage.key, -1) < found.storage.nbytes:
                raise damaged(label, f"it lacks some of the values of {tensor}")
    except _NotWeightsError as error:
        raise QuantUIError(
            f"{label} holds more than named tensors ({error!s:.80}), and loading that could run code. "
            "Choose a safetensors copy of the model."
        ) from error
    except _DAMAGE as error:
        raise damaged(label, "it is not a whole PyTorch file") from error
    keys = {each: key for key, each in tensors.items()}
    return {own: TensorInfo(each.dtype, each.shape, each.nbytes, name, key=keys[each]) for own, each in tensors.items()}


def is_loaded_whole(path: Path) -> bool:
    """Whether it is a file of the layout before torch 1.6, which cannot be mapped."""
    if path.suffix not in SUFFIXES or not path.exists():
        return False
    with opened(path) as (file, _):
        return file.read(len(_ZIP_MARK)) != _ZIP_MARK


def _zipped(file: BinaryIO) -> tuple[dict[str, _Tensor], dict[str, int]]:
    """The tensors, and the bytes that the file has for each storage."""
    with zipfile.ZipFile(file) as archive:
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
        index = entries["data.pkl"]
        if any(entry.compress_type or entry.header_offset < 0 for entry in entries.values()):
            raise ValueError("not as torch.save writes it")
        with archive.open(index) as stream:
            tensors = _named_tensors(_Unpickler(io.BytesIO(stream.read(_MAX_PICKLE_BYTES))).load())
    return tensors, {name.removeprefix("data/"): entry.file_size for name, entry in entries.items()}


def _old_layout(file: BinaryIO, size: int) -> tuple[dict[str, _Tensor], dict[str, int]]:
    """Before torch 1.6: five pickles, then each storage after its length."""
    head = io.BytesIO(file.read(_OLD_PICKLE_BYTES))
    if _Unpickler(head).load() != _OLD_MAGIC:
        raise ValueError("not as torch.save writes it")
    _, _, content, keys = (_Unpickler(head).load() for _ in range(4))
    tensors, stored, end = _named_tensors(content), {}, head.tell()
    sizes = {each.storage.key: each.storage.nbytes for each in tensors.values()}
    for key in map(_text, keys):
        if (end := end + 8 + sizes[key]) <= size:
            stored[key] = sizes[key]
    return tensors, stored


def _named_tensors(content: Any) -> dict[str, _Tensor]:
    if not isinstance(content, dict):
        raise _NotWeightsError("it is not a state dict")
    for name, value in content.items():
        if not isinstance(value, _Tensor) or not name.isprintable():
            raise _NotWeightsError(repr(name))
    return content


class _StateDict(dict[str, Any]):
    def __init__(self, pairs: Iterable[tuple[Any, Any]] = ()) -> None:
        super().__init__((_text(key), value) for key, value in pairs)

    def __setitem__(self, key: Any, value: Any) -> None:
        super().__setitem__(_text(key), value)


def _tensor(storage: Any, start: Any, shape: Any, strides: Any, *_: Any) -> _Tensor:
    if not isinstance(storage, _Storage):
        raise ValueError("not a storage")
    return _Tensor(storage, storage.dtype, start, tuple(shape), tuple(strides))


_GLOBALS = {name: name for name in _TYPES} | {
    "collections OrderedDict": _StateDict,
    "torch._utils _rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils _rebuild_tensor_v2": _tensor,
    "torch._utils _rebuild_tensor_v3": lambda *given: replace(_tensor(*given), dtype=_TYPES[_text(given[6])]),
}


def _refuse(name: str) -> None:
    raise _NotWeightsError(f"the pickle instruction {name}")


class _Unpickler(pickle._Unpickler):
    """The Python unpickler, since the C one cannot be kept from hashing a key, and crashes on a deeply nested one."""

    dispatch: ClassVar[dict[int, Any]] = {
        ord(opcode.code): pickle._Unpickler.dispatch[ord(opcode.code)]
        if _OPCODES.fullmatch(opcode.name)
        else lambda _, name=opcode.name: _refuse(name)
        for opcode in pickletools.opcodes
    } | {
        pickle.EMPTY_DICT[0]: lambda self: self.stack.append(_StateDict()),
        pickle.BUILD[0]: lambda self: self.stack.pop(),  # It gives a state dict its `_metadata`.
    }

    def find_class(self, module: str, name: str) -> Any:
        if f"{module} {name}" not in _GLOBALS:
            cut_short = not self.read(1)  # type: ignore[attr-defined]
            raise EOFError if cut_short else _NotWeightsError(ascii(f"{module}.{name}"))
        return _GLOBALS[f"{module} {name}"]

    def persistent_load(self, saved: Any) -> _Storage:
        _, kind, key, _device, count = saved[:5]
        if not is_count(count):
            raise ValueError("not a length")
        dtype = _TYPES[_text(kind)]
        return _Storage(_text(key), dtype, count * ITEM_BYTES[dtype])


def _text(value: Any) -> str:
    """Only text is ever hashed: a deeply nested tuple would overflow the stack."""
    if not isinstance(value, str):
        raise _NotWeightsError("a key that is not text")
    return value
