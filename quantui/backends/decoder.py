"""What a backend must provide, and the prefix reuse that all of them share."""

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from quantui.backends.footprint import PROMPT_CHUNK

Logits = NDArray[np.float32]
_SPARE_SLOT = -1


class Step(NamedTuple):
    """Run `tokens` after the first `position` that a slot has cached, and give the logits of the last `outputs`."""

    slot: int
    position: int
    tokens: Sequence[int]
    outputs: int


class Decoder(Protocol):
    """Each slot caches one sequence. It takes memory from its first step until it is released."""

    def forward(self, steps: Sequence[Step]) -> Logits:
        """The logits of one step after another. No step's depend on the others, and no two steps share a slot."""

    def release(self, slot: int) -> None: ...


@runtime_checkable
class Rescoring(Protocol):
    """A decoder whose logits are exact only for the likeliest tokens."""

    def rescore(self, row: int, tokens: Sequence[int]) -> Logits:
        """The exact logits of `tokens`, in one row of those that the last `forward` gave."""


@runtime_checkable
class Stretching(Protocol):
    """A decoder that may rotate every position differently once a text is longer than `steady_positions`."""

    steady_positions: int | None


class Row(NamedTuple):
    """The logits after one token. Until the next pass, `exact` gives any of them without the head's rounding."""

    logits: Logits
    exact: Callable[[Sequence[int]], Logits]


def forward_rows(decoder: Decoder, steps: Sequence[Step]) -> list[Row]:
    rescore = decoder.rescore if isinstance(decoder, Rescoring) else None
    return [
        Row(row, partial(rescore, index) if rescore else row.take) for index, row in enumerate(decoder.forward(steps))
    ]


def check_steps(steps: Sequence[Step], context: int, vocab: int) -> None:
    """For a backend whose kernels trust every position and token."""
    if len({step.slot for step in steps}) < len(steps):
        raise ValueError("Two steps share a slot.")
    for _, position, tokens, outputs in steps:
        if not (0 <= position <= context - len(tokens) and 0 <= outputs <= len(tokens)):
            raise ValueError(f"{len(tokens)} tokens and {outputs} outputs at position {position} do not fit.")
        if min(tokens) < 0 or max(tokens) >= vocab:
            raise ValueError("A token lies outside the vocabulary.")


class CachedDecoder:
    """Remembers which tokens each slot holds. Callers pass whole sequences, so they may take turns."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._steady = decoder.steady_positions if isinstance(decoder, Stretching) else None
        self._cached: dict[int, list[int]] = {}
        self._lock = threading.Lock()

    def logits(self, tokens: list[int], outputs: int = 1) -> Logits:
        """The logits that follow each of the last `outputs` tokens."""
        return self.batch_logits({0: tokens}, outputs)

    def batch_logits(self, sequences: Mapping[int, list[int]], outputs: int = 1) -> Logits:
        """The same for one sequence after another, each in the slot that is its key."""
        pieces: list[Logits] = []
        with self._lock:
            passes: list[list[Step]] = []
            room = 0
            for slot, tokens in sequences.items():
                for step in self._steps(slot, tokens, outputs):
                    if len(step.tokens) > room:
                        passes.append([])
                        room = PROMPT_CHUNK
                    passes[-1].append(step)
                    room -= len(step.tokens)
            for steps in passes:
                pieces.append(self._decoder.forward(steps))
                for step in steps:
                    self._cached[step.slot] += step.tokens
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    def visit(self, tokens: list[int], outputs: int, visitor: Callable[[Row], None]) -> None:
        """Show the rows that `logits` would give one by one, never holding many, and leave every cache as it was."""
        with self._lock:
            try:
                for step in self._steps(_SPARE_SLOT, tokens, outputs):
                    for row in forward_rows(self._decoder, [step]):
                        visitor(row)
            finally:
                self._decoder.release(_SPARE_SLOT)

    def release(self, slot: int) -> None:
        with self._lock:
            self._cached.pop(slot, None)
            self._decoder.release(slot)

    def _steps(self, slot: int, tokens: list[int], outputs: int) -> list[Step]:
        """All but the last fill a whole pass, so no two of them meet in one."""
        cached, first_output = self._cached.setdefault(slot, []), len(tokens) - outputs
        del cached[min(shared_length(cached, tokens), first_output) :]
        steps, size = [], len(tokens) if self._steady and len(tokens) > self._steady else PROMPT_CHUNK
        for position in range(len(cached), len(tokens), size):
            chunk = tokens[position : position + size]
            steps.append(Step(slot, position, chunk, min(len(chunk), max(0, position + len(chunk) - first_output))))
        return steps


def shared_length(cached: list[int], tokens: list[int]) -> int:
    if tokens[: len(cached)] == cached:
        return len(cached)
    return next((index for index, (a, b) in enumerate(zip(cached, tokens, strict=False)) if a != b), len(tokens))
