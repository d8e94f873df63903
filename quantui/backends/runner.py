"""Passes through a network in the native engine, with each sequence's memory."""

import ctypes
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from quantui.backends.decoder import Step
from quantui.backends.footprint import PROMPT_CHUNK
from quantui.backends.kernels import Kernels
from quantui.backends.network import NativeNetwork
from quantui.backends.operations import Segment
from quantui.backends.slots import Slot
from quantui.core.errors import QuantUIError
from quantui.models.picture_tokens import passes

States = NDArray[np.float32]


class NetworkRunner:
    """Runs steps through a network, up to its last operation."""

    def __init__(self, network: NativeNetwork, kernels: Kernels) -> None:
        self._network, self._kernels = network, kernels
        new_slot = partial(Slot, network.memory)
        self.slots = defaultdict(new_slot, {0: new_slot()})
        self.follower: Callable[[Step, States], None] | None = None
        """Gets each piece of a step that has run, with the states of all its tokens."""

    def run(self, steps: Sequence[Step], given: States | None = None) -> States:
        """If the network takes an input, `given` has a row for each token, and no step may be longer than a chunk."""
        earlier, last = [], []
        for step in steps:
            *leading, final = _pieces(step, self.slots[step.slot])
            earlier.append([self._pass([piece], None) for piece in leading])
            last.append(final)
        states = self._pass(last, given)
        if not any(earlier):
            return states
        finals = np.split(states, np.cumsum([piece.outputs for piece in last[:-1]], dtype=int))
        return np.concatenate([rows for own, final in zip(earlier, finals, strict=True) for rows in (*own, final)])

    def copy(self, source: int, target: int, position: int) -> None:
        self.slots[target].copy(self.slots[source], position)

    def _pass(self, pieces: Sequence[Step], given: States | None) -> States:
        network, tokens = self._network, [token for piece in pieces for token in piece.tokens]
        found = given if given is None else (given.shape, given.dtype, given.flags.c_contiguous)
        if found != (((len(tokens), network.input_width), np.float32, True) if network.input_width else None):
            raise ValueError("The rows that were given do not fit the network's input.")
        if any(len(piece.tokens) > network.longest_pass for piece in pieces):
            raise QuantUIError("A picture has more tokens than the model's config allows. Restore the original.")
        begun = [self.slots[piece.slot].begin(piece) for piece in pieces]
        segments = (Segment * len(pieces))(*(segment for segment, _ in begun))
        for segment in segments if self.follower else ():
            segment.outputs = segment.count
        states = np.empty((sum(segment.outputs for segment in segments), network.width), np.float32)
        buffers = (
            (ctypes.c_int * len(tokens))(*tokens),
            None if given is None else given.ctypes.data,
            states.ctypes.data,
        )
        try:
            self._kernels.call("decode", ctypes.byref(network.described), segments, len(segments), *buffers)
        except QuantUIError:
            failure, network.failure = network.failure, None
            if failure:
                raise failure from None
            raise
        for piece, (_, span) in zip(pieces, begun, strict=True):
            self.slots[piece.slot].finish(piece, span)
        if not ((follower := self.follower) and pieces):
            return states
        wanted = []
        for piece, own in zip(pieces, np.split(states, np.cumsum([len(each.tokens) for each in pieces])), strict=False):
            follower(piece, own)
            wanted.append(own[len(own) - piece.outputs :])
        return np.concatenate(wanted)


def _pieces(step: Step, slot: Slot) -> Iterator[Step]:
    """From wherever the slot can go on, in chunks, which is all that its rings have room for."""
    start, end = slot.take(step), len(slot.tokens)
    for first, last in passes(slot.tokens, start, PROMPT_CHUNK):
        outputs, drafted = min(last - first, max(0, step.outputs - (end - last))), max(0, step.drafted - (end - last))
        yield Step(step.slot, first, slot.tokens[first:last], outputs, drafted)
