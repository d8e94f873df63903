"""A part of the graph on one GPU. Its decoding step is replayed as a CUDA graph."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from quantui.backends.cuda import linear
from quantui.backends.cuda.batch import Batch, Memory
from quantui.backends.cuda.graphs import Recorder
from quantui.backends.cuda.parts import Part
from quantui.backends.cuda.pictures import Placed
from quantui.backends.cuda.program import Choose, Program
from quantui.backends.cuda.weights import Weights
from quantui.backends.decoder import Step
from quantui.hardware.devices import describe_failure

log = logging.getLogger(__name__)

_Rows = dict[int, Tensor]


class _CapturedStep(NamedTuple):
    graph: torch.cuda.CUDAGraph
    given: _Rows
    tiles: Tensor
    kept: _Rows


class GpuStage:
    def __init__(
        self,
        part: Part,
        weights: Weights,
        device: torch.device,
        choose: Choose,
        on_block: Callable[[int], object] = lambda done: None,
    ) -> None:
        self._device, self._given = device, part.given
        # Triton launches on the current device, wherever its tensors are.
        with torch.cuda.device(device):
            self.program = Program(part, weights, device, choose, on_block)
            torch.cuda.empty_cache()  # What repacking left, which another model in another process may need.
        self._slots: dict[int, Memory] = {}
        self._bookmarked: dict[int, Tensor] = {}
        """States."""
        self._recorder = Recorder(device)
        self._replays: dict[int, _CapturedStep] = {}
        self.graph_problem = ""

    def run(self, rows: Mapping[int, Tensor], steps: Sequence[Step], placed: Sequence[Placed] = ()) -> _Rows:
        """The rows that this part keeps. They last until the next call."""
        for slot in {step.slot for step in steps} - self._slots.keys():
            cache = torch.empty(self.program.cache_elements, dtype=linear.ACTIVATIONS, device=self._device)
            self._slots[slot] = Memory(cache, torch.empty(self.program.state_floats, device=self._device))
        # By way of the host, since on some boards a copy between two GPUs silently gives nonsense.
        given = {number: rows[number].cpu() for number in self._given}
        batch = Batch(steps, self._slots, self._device, placed)
        with torch.cuda.device(self._device):
            if batch.decoding and batch.tokens in self._replays:
                return self._replay(self._replays[batch.tokens], given, batch)
            if not batch.decoding or self.graph_problem:
                return self.program(self._on_device(given), batch)
            # To repeat a step rewrites the same rows of a cache, but would move a state on.
            slots = {step.slot: self._slots[step.slot] for step in steps}
            spares = {slot: Memory(cache, state.clone()) for slot, (cache, state) in slots.items()}
            kept = self.program(self._on_device(given), batch)
            self._record(given, Batch(steps, spares, self._device, placed), kept)
            return kept

    def copy(self, source: int, target: int) -> None:
        self._slots[target] = Memory(*(each.clone() for each in self._slots[source]))
        if source in self._bookmarked:
            self._bookmarked[target] = self._bookmarked[source]

    def bookmark(self, slot: int) -> None:
        self._bookmarked[slot] = self._slots[slot].state.clone()

    def restore(self, slot: int) -> None:
        self._slots[slot].state.copy_(self._bookmarked[slot])

    def release(self, slot: int) -> None:
        self._slots.pop(slot, None)
        self._bookmarked.pop(slot, None)

    def _on_device(self, rows: _Rows) -> _Rows:
        return {number: row.to(self._device) for number, row in rows.items()}

    def _replay(self, replay: _CapturedStep, given: _Rows, batch: Batch) -> _Rows:
        for number, row in given.items():
            replay.given[number].copy_(row)
        replay.tiles.copy_(batch.table(1))
        replay.graph.replay()
        return replay.kept

    def _record(self, given: _Rows, batch: Batch, expected: _Rows) -> None:
        """Keep a graph for this number of tokens if it repeats the step just taken."""
        try:
            inputs, tiles, kept = self._on_device(given), batch.tiles(1), _Rows()
            earlier = next((replay.graph for replay in self._replays.values()), None)
            graph = self._recorder.capture(lambda: kept.update(self.program(inputs, batch)), earlier)
            self._replay(replay := _CapturedStep(graph, inputs, tiles, kept), given, batch)
            if not all(torch.equal(kept[number].nan_to_num(), row.nan_to_num()) for number, row in expected.items()):
                raise ArithmeticError("A replayed step differs from the step itself.")
            self._replays[len(tiles)] = replay
        except Exception as error:  # Whatever stops a capture, plain launches have just worked.
            self.graph_problem = describe_failure(error)
            log.warning("Decoding on %s without a CUDA graph, which is slower. %s", self._device, self.graph_problem)
