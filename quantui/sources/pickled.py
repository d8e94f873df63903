"""What a `torch.save` file holds, found without torch and from a few kilobytes of it.

Its pickle is only parsed: nothing that it names is imported or called. The values are left to torch's
weights-only loader, so a file has to pass both.
"""

import io
import math
import pickletools
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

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
_DICT, _PARAMETER = "collections OrderedDict", "torch._utils _rebuild_parameter"
_TENSOR, _TYPED_TENSOR = "torch._utils _rebuild_tensor_v2", "torch._utils _rebuild_tensor_v3"
_LITERALS = {"BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINUNICODE", "SHORT_BINSTRING", "NONE"}
_EMPTIES: dict[str, Any] = {"EMPTY_DICT": dict, "EMPTY_LIST": list, "EMPTY_TUPLE": tuple, "NEWFALSE": bool}
_POPPED = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "APPEND": 1, "SETITEM": 2, "REDUCE": 2, "BUILD": 1, "BINPERSID": 1}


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
    except (zipfile.BadZipFile, ValueError, LookupError, TypeError, AttributeError, EOFError, RuntimeError) as error:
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
        with archive.open(index) as pickle:
            tensors = _named_tensors(_parse(io.BytesIO(pickle.read(_MAX_PICKLE_BYTES))))
    return tensors, {name.removeprefix("data/"): entry.file_size for name, entry in entries.items()}


def _old_layout(file: BinaryIO, size: int) -> tuple[dict[str, _Tensor], dict[str, int]]:
    """Before torch 1.6: five pickles, then each storage after its length."""
    head = io.BytesIO(file.read(_OLD_PICKLE_BYTES))
    if _parse(head) != _OLD_MAGIC:
        raise ValueError("not as torch.save writes it")
    _, _, content, keys = (_parse(head) for _ in range(4))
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


def _parse(pickle: BinaryIO) -> Any:
    """One pickle of protocol 2, with a description in place of each tensor."""
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[int, Any] = {}
    argument: Any
    for opcode, argument, _ in pickletools.genops(pickle):
        code = opcode.name
        start = marks.pop() if code in ("TUPLE", "APPENDS", "SETITEMS") else len(stack) - _POPPED.get(code, 0)
        items = stack[start:]
        del stack[start:]
        if code in _LITERALS or code == "NEWTRUE":
            stack.append(code == "NEWTRUE" or argument)
        elif code in _EMPTIES:
            stack.append(_EMPTIES[code]())
        elif code == "GLOBAL":
            if argument not in (*_TYPES, _DICT, _PARAMETER, _TENSOR, _TYPED_TENSOR):
                raise _NotWeightsError(ascii(argument.replace(" ", ".")))
            stack.append(argument)
        elif code == "MARK":
            marks.append(len(stack))
        elif code.endswith("BINPUT"):
            memo[argument] = stack[-1]
        elif code.endswith("BINGET"):
            stack.append(memo[argument])
        elif code.startswith("TUPLE"):
            stack.append(tuple(items))
        elif code in ("APPEND", "APPENDS"):
            stack[-1].extend(items)
        elif code in ("SETITEM", "SETITEMS"):
            stack[-1].update(zip(map(_text, items[::2]), items[1::2], strict=True))
        elif code == "BINPERSID":
            stack.append(_storage(*items[0][1:5]))
        elif code == "REDUCE":
            stack.append(_described(*items))
        elif code not in ("PROTO", "STOP", "BUILD"):  # BUILD gives a state dict its `_metadata`.
            raise _NotWeightsError(f"the pickle instruction {code}")
    return stack.pop()


def _storage(kind: Any, key: Any, _device: Any, count: Any) -> _Storage:
    if not is_count(count):
        raise ValueError("not a length")
    dtype = _TYPES[_text(kind)]
    return _Storage(_text(key), dtype, count * ITEM_BYTES[dtype])


def _described(maker: Any, arguments: Any) -> Any:
    if maker == _DICT:
        return {_text(key): value for pairs in arguments for key, value in pairs}
    if maker == _PARAMETER:
        return arguments[0]
    storage, start, shape, strides = arguments[:4]
    if not isinstance(storage, _Storage):
        raise ValueError("not a storage")
    dtype = _TYPES[_text(arguments[6])] if maker == _TYPED_TENSOR else storage.dtype
    return _Tensor(storage, dtype, start, tuple(shape), tuple(strides))


def _text(value: Any) -> str:
    """Only text is ever hashed: a deeply nested tuple would overflow the stack."""
    if not isinstance(value, str):
        raise _NotWeightsError("a key that is not text")
    return value
