"""All-reduce and all-gather between workers, both built on an all-to-all through Ray's object store.

torch.distributed cannot stand in. Its ports accept anyone (see PyTorch's SECURITY.md), where Ray's need the cluster's
token, and a payload is a pickle. Nor can one rank repeat a collective after it ran out of GPU memory.
"""

import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import reduce

import torch
from torch import Tensor

from quantui.core.process_group import ProcessGroup, Solved
from quantui.distributed.serialization import Payload

BUCKET_BYTES = 1 << 28
"""An all-reduce goes this much at a time, so that a large Hessian is never copied whole."""

Send = Callable[[Hashable, Mapping[int, Payload]], None]
"""Returns once each payload is in the `ReceiveBuffer` of its rank, under the tag."""


class ReceiveBuffer:
    """Payloads may come early and in any order, so each is kept under a tag."""

    def __init__(self) -> None:
        self._payloads: dict[Hashable, Payload] = {}
        self._changed = threading.Condition()

    def put(self, tag: Hashable, payload: Payload) -> None:
        with self._changed:
            self._payloads[tag] = payload
            self._changed.notify_all()

    def take(self, tag: Hashable) -> Payload:
        """Has no timeout: if the sender is lost, the driver stops this process too."""
        with self._changed:
            self._changed.wait_for(lambda: tag in self._payloads)
            return self._payloads.pop(tag)


class RayProcessGroup(ProcessGroup):
    def __init__(self, rank: int, size: int, device: torch.device, buffer: ReceiveBuffer, send: Send) -> None:
        self.rank, self.world_size = rank, size
        self._device, self._buffer, self._send = device, buffer, send
        self._others = [other for other in range(size) if other != rank]
        self._sequence = 0
        self._replay: dict[int, dict[int, Payload]] | None = None
        """What each all-to-all brought, by sequence number, for as long as a retry may repeat it."""

    def all_reduce(self, *tensors: Tensor) -> None:
        """A reduce-scatter, then an all-gather. Each slice is summed by one rank, so all get the same bits."""
        for pieces in _buckets(tensors):
            slices = list(zip(*(piece.tensor_split(self.world_size) for piece in pieces), strict=True))
            parts = self._all_to_all({other: Payload.of(slices[other]) for other in self._others})
            own = zip(slices[self.rank], *(part.load() for part in parts.values()), strict=True)
            totals = [reduce(Tensor.add_, theirs).add_(mine.cpu()) for mine, *theirs in own]
            summed = self._all_to_all(dict.fromkeys(self._others, Payload.of(totals)))
            for rank, targets in enumerate(slices):
                for target, total in zip(targets, totals if rank == self.rank else summed[rank].load(), strict=True):
                    target.copy_(total)

    def map(self, tasks: Sequence[Callable[[], Solved]]) -> list[Solved]:
        own = [task() for task in self.shard(tasks)]
        theirs = self._all_to_all(dict.fromkeys(self._others, Payload.of(own)))
        shares = {self.rank: own} | {rank: payload.load(self._device) for rank, payload in theirs.items()}
        return [shares[number % self.world_size][number // self.world_size] for number in range(len(tasks))]

    def retried(self, retry: Callable[[Callable[[], Solved]], Solved], work: Callable[[], Solved]) -> Solved:
        first, outer = self._sequence, self._replay

        def from_the_start() -> Solved:
            self._sequence = first
            return work()

        self._replay = {} if outer is None else outer
        try:
            return retry(from_the_start)
        finally:
            self._replay = outer

    def _all_to_all(self, payloads: Mapping[int, Payload]) -> dict[int, Payload]:
        self._sequence += 1
        replay = {} if self._replay is None else self._replay
        if self._sequence not in replay:
            self._send((self._sequence, self.rank), payloads)
            replay[self._sequence] = {other: self._buffer.take((self._sequence, other)) for other in self._others}
        return replay[self._sequence]


def _buckets(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    pieces: list[Tensor] = []
    room = BUCKET_BYTES
    for tensor in tensors:
        for piece in torch.atleast_1d(tensor).tensor_split(tensor.nbytes // BUCKET_BYTES + 1):
            if pieces and piece.nbytes > room:
                yield pieces
                pieces, room = [], BUCKET_BYTES
            pieces.append(piece)
            room -= piece.nbytes
    if pieces:
        yield pieces
