"""Batches of activations that outlast the process, so that a long pass can go on where it stopped."""

import json
import struct
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quantui.core.atomic_files import atomic_write
from quantui.formats.destination import DamagedWorkError

_LENGTH = struct.Struct("<Q")


class ActivationFile:
    """A file of float32 tensors, then their index in JSON, then its length. One tensor is in memory at a time."""

    def __init__(self, path: Path, device: torch.device) -> None:
        self.path, self._device = path, device

    def exists(self) -> bool:
        return self.path.exists()

    def clear(self) -> None:
        self.path.unlink(missing_ok=True)

    def write(self, batches: Iterable[Tensor]) -> None:
        self.write_named((str(number), batch) for number, batch in enumerate(batches))

    def write_named(self, batches: Iterable[tuple[str, Tensor]], notes: Any = None) -> None:
        """Replaces the file once all of it is on the disk. `notes` are anything that JSON holds."""
        with atomic_write(self.path) as file:
            places = {}
            for name, batch in batches:
                values = batch.detach().to("cpu", torch.float32).contiguous().numpy()
                places[name] = file.tell(), values.shape, _checksum(values)
                file.write(values.data)
            index = json.dumps({"places": places, "notes": notes}).encode()
            file.write(index + _LENGTH.pack(len(index)))
        self.__dict__.pop("_index", None)

    @property
    def notes(self) -> Any:
        return self._index["notes"]

    @property
    def shapes(self) -> dict[str, list[int]]:
        return {name: shape for name, (_, shape, _) in self._index["places"].items()}

    def __iter__(self) -> Iterator[Tensor]:
        return (self[name] for name in self._index["places"])

    def __getitem__(self, name: str | int) -> Tensor:
        if str(name) not in self._index["places"]:
            raise DamagedWorkError(self.path)
        offset, shape, checksum = self._index["places"][str(name)]
        batch = torch.empty(shape)
        with self.path.open("rb") as file:
            file.seek(offset)
            file.readinto(batch.numpy().data)
        if _checksum(batch.numpy()) != checksum:
            raise DamagedWorkError(self.path)
        return batch.to(self._device)

    @cached_property
    def _index(self) -> dict[str, Any]:
        try:
            with self.path.open("rb") as file:
                end = file.seek(-_LENGTH.size, 2)
                (length,) = _LENGTH.unpack(file.read())
                file.seek(end - length)
                return json.loads(file.read(length))
        except (OSError, ValueError) as error:
            raise DamagedWorkError(self.path) from error


def _checksum(values: np.ndarray) -> int:
    """A plain sum, which is ten times as quick as a CRC and still shows a lost or flipped part."""
    return int(values.view(np.uint32).sum(dtype=np.uint32))
