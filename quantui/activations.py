"""Batches of activations, held in memory up to a budget and on disk beyond it."""

import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor


class Store:
    """The budget and the folder that a job's activations share."""

    def __init__(self, folder: Path, budget_bytes: int, device: torch.device) -> None:
        self.device = device
        self.free_bytes = budget_bytes
        self.folder = folder


class Activations:
    """A list of float32 batches. Reading one gives it on the store's device."""

    def __init__(self, store: Store, batches: Iterable[Tensor] = ()) -> None:
        self._store = store
        self._batches: dict[int, Tensor | tuple[Path, torch.Size]] = {}
        for batch in batches:
            self.append(batch)

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Tensor]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Tensor:
        batch = self._batches[index]
        if not isinstance(batch, Tensor):
            path, shape = batch
            batch = torch.empty(shape)
            with path.open("rb") as file:
                file.readinto(batch.numpy().data)
        return batch.to(self._store.device)

    def __setitem__(self, index: int, batch: Tensor) -> None:
        self._release(index)
        batch = batch.cpu().contiguous()
        if batch.nbytes <= self._store.free_bytes:
            self._store.free_bytes -= batch.nbytes
            self._batches[index] = batch
        else:
            path = self._store.folder / f"{uuid.uuid4().hex}.activations"
            path.write_bytes(batch.numpy().data)
            self._batches[index] = path, batch.shape

    def append(self, batch: Tensor) -> None:
        self[len(self)] = batch

    def clear(self) -> None:
        for index in list(self._batches):
            self._release(index)

    def _release(self, index: int) -> None:
        batch = self._batches.pop(index, None)
        if isinstance(batch, Tensor):
            self._store.free_bytes += batch.nbytes
        elif batch is not None:
            batch[0].unlink()
