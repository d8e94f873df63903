"""A team of several. All that it does is made of one step: each member hands a parcel to each of the others."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import reduce

import torch
from torch import Tensor

from quantui.core.process_group import ProcessGroup, Solved
from quantui.distributed.post import Mailbox, Parcel

ROUND_BYTES = 1 << 28
"""Sums go this much at a time, so that a large Hessian is never copied whole."""

Send = Callable[[Hashable, Mapping[int, Parcel]], None]
"""Returns once each parcel is in the mailbox of the member with that rank, under the label."""


class RayProcessGroup(ProcessGroup):
    def __init__(self, rank: int, size: int, device: torch.device, mailbox: Mailbox, send: Send) -> None:
        self.rank, self.size = rank, size
        self._device, self._mailbox, self._send = device, mailbox, send
        self._others = [other for other in range(size) if other != rank]
        self._round = 0
        self._kept: dict[int, dict[int, Parcel]] | None = None
        """What each round brought, for as long as it may be repeated."""

    def sum(self, *tensors: Tensor) -> None:
        """Each member adds up one slice, so its traffic is the same in a team of any size."""
        for pieces in _in_rounds(tensors):
            slices = list(zip(*(piece.tensor_split(self.size) for piece in pieces), strict=True))
            parts = self._exchange({other: Parcel.of(slices[other]) for other in self._others})
            own = zip(slices[self.rank], *(part.open() for part in parts.values()), strict=True)
            totals = [reduce(Tensor.add_, theirs).add_(mine.cpu()) for mine, *theirs in own]
            summed = self._exchange(dict.fromkeys(self._others, Parcel.of(totals)))
            for rank, targets in enumerate(slices):
                for target, total in zip(targets, totals if rank == self.rank else summed[rank].open(), strict=True):
                    target.copy_(total)

    def divide(self, tasks: Sequence[Callable[[], Solved]]) -> list[Solved]:
        own = [task() for task in self.share(tasks)]
        theirs = self._exchange(dict.fromkeys(self._others, Parcel.of(own)))
        shares = {self.rank: own} | {rank: parcel.open(self._device) for rank, parcel in theirs.items()}
        return [shares[number % self.size][number // self.size] for number in range(len(tasks))]

    def retried(self, retry: Callable[[Callable[[], Solved]], Solved], work: Callable[[], Solved]) -> Solved:
        first, outer = self._round, self._kept

        def from_the_start() -> Solved:
            self._round = first
            return work()

        self._kept = {} if outer is None else outer
        try:
            return retry(from_the_start)
        finally:
            self._kept = outer

    def _exchange(self, parcels: Mapping[int, Parcel]) -> dict[int, Parcel]:
        self._round += 1
        kept = {} if self._kept is None else self._kept
        if self._round not in kept:
            self._send((self._round, self.rank), parcels)
            kept[self._round] = {other: self._mailbox.take((self._round, other)) for other in self._others}
        return kept[self._round]


def _in_rounds(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    pieces: list[Tensor] = []
    room = ROUND_BYTES
    for tensor in tensors:
        for piece in torch.atleast_1d(tensor).tensor_split(tensor.nbytes // ROUND_BYTES + 1):
            if pieces and piece.nbytes > room:
                yield pieces
                pieces, room = [], ROUND_BYTES
            pieces.append(piece)
            room -= piece.nbytes
    if pieces:
        yield pieces
