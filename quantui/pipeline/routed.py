"""The calibration tokens that reach a module of experts, kept so that each expert is read once for all of them."""

import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager

import numpy as np
import torch
from torch import Tensor

from quantui.calibration.activations import Activations, Store
from quantui.core.process_group import ProcessGroup
from quantui.models.experts import Expert, routing
from quantui.models.whole_blocks import LoadedBlock

TOKENS_AT_ONCE = 1024


class Routed:
    """A file has each token's input, and beside it the sum of its experts' outputs so far.

    It holds the whole team's tokens, so that one member can take an expert alone.
    """

    def __init__(
        self, block: LoadedBlock, path: str, windows: Iterable[Tensor], store: Store, team: ProcessGroup
    ) -> None:
        self._file, self._device, self._team = store.folder / f"{uuid.uuid4().hex}.routed", store.device, team
        own = (routing(*block.call_of(path, window)) for window in windows)
        choices, shares, owners = [], [], []
        with self._file.open("wb") as file:
            while any(found := team.gather(next(own, None))):
                for rank, window in enumerate(found):
                    if window:
                        inputs, chosen, share = (each.cpu() for each in window)
                        file.write(torch.stack([inputs, torch.zeros_like(inputs)], 1).numpy().data)
                        choices.append(chosen)
                        shares.append(share)
                        owners.append(rank)
        self._chosen, self._shares = torch.cat(choices), torch.cat(shares)
        self._shape, self._window_tokens = (len(self._chosen), 2, inputs.shape[1]), len(inputs)
        self._own_windows = [place for place, rank in enumerate(owners) if rank == team.rank]

    def counts(self, experts: int) -> Tensor:
        return self._chosen.flatten().bincount(minlength=experts)[:experts].to(self._device)

    def inputs(self, number: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Some of an expert's tokens at a time: their places, their inputs and its share in each."""
        tokens, ranks = torch.where(self._chosen == number)
        for some, own in zip(tokens.split(TOKENS_AT_ONCE), ranks.split(TOKENS_AT_ONCE), strict=True):
            if len(some):
                inputs = torch.from_numpy(np.asarray(self._mapped()[some.numpy(), 0]))
                yield some, inputs.to(self._device), self._shares[some, own, None].to(self._device)

    def add_outputs(self, expert: Expert) -> None:
        for tokens, inputs, shares in self.inputs(expert.number):
            self._mapped()[tokens.numpy(), 1] += (expert(inputs) * shares).cpu().numpy()

    def pool_outputs(self) -> None:
        """Add those of the other members' experts."""
        for first in range(0, len(self._chosen), TOKENS_AT_ONCE) if self._team.size > 1 else ():
            rows = slice(first, first + TOKENS_AT_ONCE)
            outputs = np.array(self._mapped()[rows, 1])
            self._team.sum(torch.from_numpy(outputs))
            self._mapped()[rows, 1] = outputs

    def outputs(self, window: int) -> Tensor:
        """For one of this member's windows."""
        first = self._own_windows[window] * self._window_tokens
        rows = slice(first, first + self._window_tokens)
        return torch.from_numpy(np.array(self._mapped()[rows, 1])).to(self._device)

    def discard(self) -> None:
        self._file.unlink()

    def _mapped(self) -> np.memmap:
        """Afresh each time, so that the rows already read leave memory."""
        return np.memmap(self._file, np.float32, "r+", shape=self._shape)


class Passes:
    """A block and the stream that waits before it. Experts that are done are not run again."""

    def __init__(self, block: LoadedBlock, stream: Activations, team: ProcessGroup) -> None:
        self.block, self.stream, self._team = block, stream, team
        self._routed: dict[str, Routed] = {}
        self._window = 0

    def windows(self) -> Iterator[Tensor]:
        with self._known_outputs():
            for number, window in enumerate(window for batch in self.stream for window in batch):
                self._window = number
                yield window

    def route(self, path: str) -> Routed:
        """The caller adds every expert's outputs before the next pass."""
        routed = Routed(self.block, path, self.windows(), self.stream.store, self._team)
        self._routed[path] = routed
        return routed

    def advance(self) -> None:
        self._window = 0
        with self._known_outputs():
            for number, batch in enumerate(self.stream):
                outputs = []
                for window in batch:
                    outputs.append(self.block(window[None]))
                    self._window += 1
                self.stream[number] = torch.cat(outputs)
        for routed in self._routed.values():
            routed.discard()

    def _known_outputs(self) -> AbstractContextManager[None]:
        def known(routed: Routed) -> Callable[..., Tensor]:
            return lambda *arguments, **options: routed.outputs(self._window)

        return self.block.experts_as({path: known(routed) for path, routed in self._routed.items()})
