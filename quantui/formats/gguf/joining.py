"""Joins the tensors that wait on disk into a GGUF file or, for a large model, into several."""

import os
import struct
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from gguf import GGUFValueType

from quantui.core.atomic_files import atomic_replace, begin_flush, fsync
from quantui.formats.destination import DamagedWorkError
from quantui.formats.gguf import sizes
from quantui.formats.gguf.modelfile import is_projector
from quantui.formats.writer import checksum_of
from quantui.sources.gguf_header import SUFFIX
from quantui.sources.headers import read_range

_FREED_AT_ONCE = 1 << 27  # Bytes of pieces. They go after a flush, and one for each tensor would be slow.


class Piece(NamedTuple):
    path: Path
    size: int
    checksum: int


class WaitingTensor(NamedTuple):
    name: str
    kind: str
    shape: tuple[int, ...]
    pieces: Sequence[Piece]

    @property
    def size(self) -> int:
        return sum(piece.size for piece in self.pieces)


class _HeaderWriter(gguf.GGUFWriter):
    def _pack_val(
        self, val: Any, vtype: GGUFValueType, add_vtype: bool, sub_type: GGUFValueType | None = None
    ) -> bytes:
        """llama.cpp needs the key for merges even if there are none, and `gguf` refuses an empty array."""
        if vtype == GGUFValueType.ARRAY and not val:
            return struct.pack("<IIQ", vtype, GGUFValueType.STRING, 0)
        return super()._pack_val(val, vtype, add_vtype, sub_type)


def begun_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob(f"*{SUFFIX}") if not is_projector(path.name))


def join(
    folder: Path,
    stem: str,
    architecture: str,
    keys: Mapping[str, Any],
    tensors: Sequence[WaitingTensor],
    committed: bool,
) -> Path:
    """Returns the first file. It may be cut short and run again: a piece goes only when it has read back whole."""
    groups = _split(tensors)
    endings = [f"-{number:05d}-of-{len(groups):05d}" * (len(groups) > 1) for number in range(1, len(groups) + 1)]
    paths = [folder / f"{stem}{ending}{SUFFIX}" for ending in endings]
    if (begun := begun_files(folder)) and paths[0] not in begun:  # By a version that named or split it otherwise.
        paths, groups = begun[:1], [list(tensors)]
    for number, (path, group) in enumerate(zip(paths, groups, strict=True)):
        if not path.exists():
            writer = _header(architecture, {} if number else keys, group)
            if len(groups) > 1:
                writer.add_uint16(gguf.Keys.Split.LLM_KV_SPLIT_NO, number)
                writer.add_uint16(gguf.Keys.Split.LLM_KV_SPLIT_COUNT, len(groups))
                writer.add_int32(gguf.Keys.Split.LLM_KV_SPLIT_TENSORS_COUNT, len(tensors))
            _begin(path, writer, group)
        _fill(path, group, committed)
    return paths[0]


def _split(tensors: Sequence[WaitingTensor]) -> list[list[WaitingTensor]]:
    groups, room = list[list[WaitingTensor]](), 0
    for tensor in tensors:
        if tensor.size > room:
            groups.append([])
            room = sizes.SPLIT_BYTES
        groups[-1].append(tensor)
        room -= tensor.size
    return groups


def _header(architecture: str, keys: Mapping[str, Any], tensors: Sequence[WaitingTensor]) -> gguf.GGUFWriter:
    writer = _HeaderWriter(None, architecture)
    for key, value in keys.items():
        unsigned = type(value) is int and not key.startswith("general.sampling.")
        writer.add_key_value(key, value, GGUFValueType.UINT32 if unsigned else GGUFValueType.get_type(value))
    for tensor in tensors:  # With any numpy type but uint8, the shape is taken to count weights.
        kind = gguf.GGMLQuantizationType[tensor.kind]
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), tensor.size, kind)
    return writer


def _begin(path: Path, writer: gguf.GGUFWriter, tensors: Sequence[WaitingTensor]) -> None:
    draft = tensors[0].pieces[0].path.with_name("header")
    try:
        writer.write_header_to_file(draft)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()
    # The file gets its whole length now, with holes where the tensors go, so their places follow from its end.
    os.truncate(draft, sizes.padded(draft.stat().st_size) + _room(tensors))
    atomic_replace(draft, path)


def _fill(path: Path, tensors: Sequence[WaitingTensor], committed: bool) -> None:
    start, copied = path.stat().st_size - _room(tensors), list[Path]()
    with path.open("r+b") as file:
        flushed = start
        for tensor in tensors:
            place = start
            for piece in tensor.pieces:
                if piece.path.exists():
                    file.seek(place)
                    file.writelines(read_range(piece.path, 0, piece.size))
                    file.flush()
                if checksum_of(path, place, piece.size) != piece.checksum:
                    raise DamagedWorkError(piece.path)
                copied.append(piece.path)
                place += piece.size
            begin_flush(file, start, place)
            start += sizes.padded(tensor.size)
            if start - flushed >= _FREED_AT_ONCE or tensor is tensors[-1]:
                if committed:
                    fsync(path)
                for each in copied:
                    each.unlink(missing_ok=True)
                flushed, copied = start, []


def _room(tensors: Sequence[WaitingTensor]) -> int:
    return sum(sizes.padded(tensor.size) for tensor in tensors)
