"""Writes a GGUF file. Its header must come first, so tensors wait on disk until all of them are known."""

import os
import shutil
import struct
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch
from gguf import GGUFValueType
from torch import Tensor

from quantui.core.atomic_files import atomic_replace, fsync
from quantui.core.weights import QuantizedWeight
from quantui.formats.destination import DamagedWorkError
from quantui.formats.gguf import blocks
from quantui.formats.gguf.metadata import GgufMetadata
from quantui.formats.gguf.modelfile import MODELFILE
from quantui.formats.writer import PartFiles, checksum_of, require_finite, write_json
from quantui.sources.dtypes import DTYPES
from quantui.sources.gguf_header import SUFFIX
from quantui.sources.gguf_layout import interleave, is_interleaved, to_gguf_name
from quantui.sources.headers import read_range

_CHUNK_ELEMENTS = 1 << 22
_TABLES = ("token_embd.weight", "output.weight")
_FLOAT_KINDS = {DTYPES[kind]: kind for kind in ("BF16", "F16", "F32")}


class _Spooled(NamedTuple):
    name: str
    kind: str
    byte_shape: tuple[int, ...]
    checksum: int


class _HeaderWriter(gguf.GGUFWriter):
    def _pack_val(
        self, val: Any, vtype: GGUFValueType, add_vtype: bool, sub_type: GGUFValueType | None = None
    ) -> bytes:
        """llama.cpp needs the key for merges even if there are none, and `gguf` refuses an empty array."""
        if vtype == GGUFValueType.ARRAY and not val:
            return struct.pack("<IIQ", vtype, GGUFValueType.STRING, 0)
        return super()._pack_val(val, vtype, add_vtype, sub_type)


class GgufWriter:
    def __init__(
        self, folder: Path, config: dict[str, Any], metadata: GgufMetadata, warn: Callable[[str], None], size_name: str
    ) -> None:
        self._size_name = size_name
        self._folder, self._config, self._metadata, self._warn = folder, config, metadata, warn
        self._architecture = metadata.architecture
        for warning in metadata.warnings:
            warn(warning)
        self._parts = PartFiles(folder)
        self._spooled: list[_Spooled] = []
        self._linear_kinds = Counter[str]()
        self._widenings: set[str] = set()

    def add(self, tensors: Mapping[str, QuantizedWeight | Tensor]) -> None:
        """The linears must come before the tables, which are rounded only beside quantized linears."""
        if self._architecture.rope_factors and not self._spooled:
            self._spool("rope_freqs.weight", "F32", [torch.tensor(self._architecture.rope_factors)])
        for name, tensor in tensors.items():
            stored = to_gguf_name(name, self._architecture.name)
            if stored is None or name not in self._architecture.tensors:
                # Old checkpoints hold RoPE's frequencies, and biases of zero on linears that have none.
                if isinstance(tensor, QuantizedWeight) or (tensor.any() and not name.endswith(".inv_freq")):
                    self._warn(f"{name} is left out, since the model does not use it and GGUF has no place for it.")
            elif isinstance(tensor, Tensor) and stored in _TABLES and self._linear_kinds.keys() - _FLOAT_KINDS.values():
                chunks = tensor.split(max(1, _CHUNK_ELEMENTS // tensor.shape[1]))
                self._spool(stored, "Q8_0", (_round_rows(name, rows) for rows in chunks))
            else:
                kind, rows = self._encode(name, tensor)
                if is_interleaved(name, self._architecture.name):
                    rows = interleave(rows, self._architecture.settings["attention.key_length"])
                self._spool(stored, kind, [rows])
                if len(tensor.shape) == 2 and stored not in _TABLES:
                    self._linear_kinds[kind] += 1

    def commit(self) -> dict[str, Any]:
        return {
            "parts": self._parts.commit(),
            "tensors": list(self._spooled),
            "kinds": dict(self._linear_kinds),
            "widenings": sorted(self._widenings),
        }

    def rewind(self, state: Mapping[str, Any]) -> None:
        self._parts.rewind(state["parts"], joining=any(self._folder.glob(f"*{SUFFIX}")))
        self._spooled = [_Spooled(*tensor) for tensor in state["tensors"]]
        self._linear_kinds, self._widenings = Counter(state["kinds"]), set(state["widenings"])

    def finish(self) -> None:
        """After a commit, it may be cut short and run again: a part goes only when its place has read back whole."""
        kind = self._linear_kinds.most_common(1)[0][0]
        path = next(
            self._folder.glob(f"*{SUFFIX}"), self._folder / f"{self._metadata.name}-{self._size_name or kind}{SUFFIX}"
        )
        if not path.exists():
            self._write_header(path, kind)
        self._write_tensors(path)
        shutil.rmtree(self._parts.folder)
        text = f"FROM ./{path.name}\n{self._metadata.modelfile_settings}"
        (self._folder / MODELFILE).write_bytes(text.encode())
        write_json(self._folder / "config.json", self._config)
        if self._widenings:
            self._warn(f"To keep them exact, GGUF takes more room for weights of {'; '.join(sorted(self._widenings))}.")

    def _write_header(self, path: Path, kind: str) -> None:
        writer, draft = _HeaderWriter(None, self._architecture.name), self._parts.folder / "header"
        named = gguf.LlamaFileType.__members__.get(f"MOSTLY_{self._size_name}")
        writer.add_file_type(named or gguf.LlamaFileType["ALL_F32" if kind == "F32" else f"MOSTLY_{kind}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for key, value in self._metadata.keys.items():
            unsigned = type(value) is int and not key.startswith("general.sampling.")
            writer.add_key_value(key, value, GGUFValueType.UINT32 if unsigned else GGUFValueType.get_type(value))
        for tensor, size in zip(self._spooled, self._parts.sizes, strict=True):
            dtype = gguf.GGMLQuantizationType[tensor.kind]
            writer.add_tensor_info(tensor.name, tensor.byte_shape, np.dtype(np.uint8), size, dtype)
        try:
            writer.write_header_to_file(draft)
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
        finally:
            writer.close()
        # The file gets its whole length now, with holes where the tensors go, so their places follow from its end.
        os.truncate(draft, _padded(draft.stat().st_size) + sum(map(_padded, self._parts.sizes)))
        atomic_replace(draft, path)

    def _write_tensors(self, path: Path) -> None:
        start = path.stat().st_size - sum(map(_padded, self._parts.sizes))
        for number, (tensor, size) in enumerate(zip(self._spooled, self._parts.sizes, strict=True)):
            part = self._parts.path(number)
            if part.exists():
                with path.open("r+b") as file:
                    file.seek(start)
                    file.writelines(read_range(part, 0, size))
                fsync(path)
            if checksum_of(path, start, size) != tensor.checksum:
                raise DamagedWorkError(part)
            part.unlink(missing_ok=True)
            start += _padded(size)

    def _encode(self, name: str, tensor: QuantizedWeight | Tensor) -> tuple[str, Tensor]:
        if isinstance(tensor, QuantizedWeight):
            require_finite(name, tensor.scales)
            kind, rows = blocks.encode(name.removesuffix(".weight"), tensor)
            if not kind.startswith(f"Q{tensor.scheme.bits}"):
                self._widenings.add(f"{tensor.scheme.bits} bits (as {kind})")
            return kind, rows
        require_finite(name, tensor)
        tensor = tensor.float() if tensor.ndim == 1 else tensor  # llama.cpp takes norms and biases in no other type.
        return _FLOAT_KINDS[tensor.dtype], tensor

    def _spool(self, name: str, kind: str, chunks: Iterable[Tensor]) -> None:
        rows = checksum = 0
        with self._parts.next.open("wb") as file:
            for chunk in chunks:
                data = chunk.cpu().contiguous().view(torch.uint8).numpy()
                file.write(data.data)
                rows, checksum = rows + len(data), zlib.crc32(data.data, checksum)
        self._parts.take_next()
        self._spooled.append(_Spooled(name, kind, (rows, *data.shape[1:]), checksum))


def _padded(size: int) -> int:
    return size + -size % gguf.GGUF_DEFAULT_ALIGNMENT


def _round_rows(name: str, rows: Tensor) -> Tensor:
    require_finite(name, rows)
    return torch.from_numpy(gguf.quantize(rows.float().numpy(), gguf.GGMLQuantizationType.Q8_0))
