"""Writes a checkpoint a part at a time, then joins the parts into shards without loading them."""

import json
import math
import shutil
import struct
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from quantui.checkpoint.destination import SHARD_BYTES
from quantui.checkpoint.headers import INDEX_FILE, SINGLE_FILE, read_header
from quantui.errors import QuantUIError

_COPY_BYTES = 1 << 22


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False) + "\n", encoding="utf-8")


def require_finite(name: str, tensor: Tensor) -> None:
    if tensor.is_floating_point() and tensor.numel() and not all(end.isfinite() for end in tensor.aminmax()):
        raise QuantUIError(f"{name} holds NaN or infinite values. The source is damaged: download it again.")


class CheckpointWriter:
    def __init__(self, folder: Path, shard_bytes: int = SHARD_BYTES) -> None:
        self._folder = folder
        self._shard_bytes = shard_bytes
        self._parts_folder = folder / "parts"
        self._parts_folder.mkdir()
        self._parts: list[Path] = []

    def add(self, tensors: dict[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            require_finite(name, tensor)
        self._parts.append(self._parts_folder / f"{len(self._parts)}.safetensors")
        save_file({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, self._parts[-1])

    def finish(self) -> None:
        shards: list[list[Path]] = []
        room = 0
        for part in self._parts:
            size = part.stat().st_size
            if size > room:
                shards.append([])
                room = self._shard_bytes
            shards[-1].append(part)
            room -= size

        weight_map, total = {}, 0
        for number, parts in enumerate(shards, 1):
            shard = SINGLE_FILE if len(shards) == 1 else f"model-{number:05d}-of-{len(shards):05d}.safetensors"
            for name, size in _join(parts, self._folder / shard).items():
                weight_map[name] = shard
                total += size
            for part in parts:
                part.unlink()
        if len(shards) > 1:
            write_json(self._folder / INDEX_FILE, {"metadata": {"total_size": total}, "weight_map": weight_map})
        shutil.rmtree(self._parts_folder)


def _join(parts: list[Path], target: Path) -> dict[str, int]:
    """Copy the parts' tensors into one safetensors file. Returns each tensor's size."""
    pieces = []
    for part in parts:
        entries, data_start = read_header(part)
        for name, entry in entries.items():
            start, end = entry["data_offsets"]
            pieces.append((name, entry, part, data_start + start, end - start))
    # The format allows no gaps, so tensors stay aligned only if those of odd size come last.
    pieces.sort(key=lambda piece: -math.gcd(piece[-1], 8))

    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, entry, _, _, size in pieces:
        header[name] = {**entry, "data_offsets": [offset, offset + size]}
        offset += size
    encoded = json.dumps(header, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % 8)

    with target.open("wb") as output:
        output.write(struct.pack("<Q", len(encoded)) + encoded)
        for _, _, part, start, size in pieces:
            with part.open("rb") as file:
                file.seek(start)
                for copied in range(0, size, _COPY_BYTES):
                    output.write(file.read(min(_COPY_BYTES, size - copied)))
    return {name: size for name, _, _, _, size in pieces}
