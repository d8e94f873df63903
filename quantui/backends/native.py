"""The native backends, where the engine runs whole decoder steps."""

import ctypes
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from quantui.backends.cached_packing import CachedPacker
from quantui.backends.decoder import MOST_DRAFTED, Logits, Step, check_steps
from quantui.backends.footprint import PROMPT_CHUNK
from quantui.backends.head import OutputHead
from quantui.backends.kernels import Kernels
from quantui.backends.library import native_library
from quantui.backends.network import NativeNetwork
from quantui.backends.operations import Segment
from quantui.backends.slots import Slot
from quantui.core.errors import QuantUIError
from quantui.core.progress import OnStep
from quantui.formats.reader import Checkpoint
from quantui.models.graph import Graph, Norm
from quantui.models.graph_weights import GraphWeights
from quantui.models.registry import running_spec

States = NDArray[np.float32]


class NetworkRunner:
    """Runs steps through a network, up to its last operation."""

    def __init__(self, network: NativeNetwork, kernels: Kernels) -> None:
        self._network, self._kernels = network, kernels
        new_slot = partial(Slot, network.memory)
        self.slots = defaultdict(new_slot, {0: new_slot()})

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

    def _pass(self, pieces: Sequence[Step], given: States | None) -> States:
        network, tokens = self._network, [token for piece in pieces for token in piece.tokens]
        found = given if given is None else (given.shape, given.dtype, given.flags.c_contiguous)
        if found != (((len(tokens), network.input_width), np.float32, True) if network.input_width else None):
            raise ValueError("The rows that were given do not fit the network's input.")
        begun = [self.slots[piece.slot].begin(piece) for piece in pieces]
        segments = (Segment * len(pieces))(*(segment for segment, _ in begun))
        states = np.empty((sum(piece.outputs for piece in pieces), network.width), np.float32)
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
        return states


def _pieces(step: Step, slot: Slot) -> Iterator[Step]:
    """From wherever the slot can go on, in chunks, which is all that its rings have room for."""
    start, end = slot.take(step), len(slot.tokens)
    for first in range(start, end, PROMPT_CHUNK):
        last = min(end, first + PROMPT_CHUNK)
        outputs, drafted = min(last - first, max(0, step.outputs - (end - last))), max(0, step.drafted - (end - last))
        yield Step(step.slot, first, slot.tokens[first:last], outputs, drafted)


class NativeDecoder:
    general_path = ""

    def __init__(
        self, checkpoint: Checkpoint, path: str, context: int, threads: int, on_step: OnStep, cache_bits: int = 16
    ) -> None:
        library, spec = native_library(), running_spec(checkpoint.source)
        if isinstance(library, str):
            raise QuantUIError(library)
        graph, steady = spec.graph, spec.steady_positions
        assert isinstance(graph, Graph)
        # A guess that crossed the steady positions would change the frequencies for the tokens before it.
        self.most_drafted = 0 if steady and context > steady else MOST_DRAFTED
        kernels, self._context, self._cap = Kernels(library, path, threads), context, graph.logit_cap
        packer = CachedPacker(checkpoint, Kernels(library, path, threads, borrow_threads=True))
        network = NativeNetwork(
            checkpoint,
            graph,
            packer,
            kernels,
            context=context,
            steady_positions=steady,
            cache_bits=cache_bits,
            on_block=lambda done: on_step(done, spec.blocks + 1),
        )
        self._runner, weights, norm = (
            NetworkRunner(network, kernels),
            GraphWeights(checkpoint),
            graph.nodes[-1].operation,
        )
        gains = weights.floats(norm.gains) if isinstance(norm, Norm) and norm.gains else torch.ones(network.width)
        bits = max(network.weights_by_bits, key=network.weights_by_bits.__getitem__, default=None)
        module = weights.stored.module(graph.head, spec.tied)
        self._head = OutputHead(checkpoint, packer, kernels, module, graph.head.shape, bits, gains)
        on_step(spec.blocks + 1, spec.blocks + 1)

    def forward(self, steps: Sequence[Step]) -> Logits:
        check_steps(steps, self._context, self._head.vocab)
        return self._capped(self._head.logits(self._runner.run(steps)))

    def rescore(self, row: int, tokens: Sequence[int]) -> Logits | None:
        exact = self._head.rescore(row, tokens)
        return None if exact is None else self._capped(exact)

    def reusable(self, slot: int, position: int) -> int:
        return self._runner.slots[slot].reusable(position) if slot in self._runner.slots else 0

    def release(self, slot: int) -> None:
        self._runner.slots.pop(slot, None)

    def _capped(self, logits: Logits) -> Logits:
        if self._cap:
            np.tanh(np.divide(logits, self._cap, out=logits), out=logits)
            logits *= self._cap
        return logits
