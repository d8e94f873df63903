"""A run of blocks on one GPU. Its decoding step is replayed as a CUDA graph."""

import logging
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from quantui.backends.cuda import linear
from quantui.backends.cuda.attention import Attention
from quantui.backends.cuda.blocks import Block, Geometry
from quantui.backends.cuda.graphs import Recorder
from quantui.backends.cuda.linear import Linear, Norm, TritonLinear
from quantui.backends.decoder import Step
from quantui.hardware.devices import describe_failure

log = logging.getLogger(__name__)

Choose = Callable[[TritonLinear, Norm | None], Linear]


class _GpuBlock:
    def __init__(self, block: Block, epsilon: float, device: torch.device, choose: Choose) -> None:
        self.attention_norm = Norm(block.attention_norm.to(device), epsilon)
        self.mlp_norm = Norm(block.mlp_norm.to(device), epsilon)
        self.head_norms = None if block.head_norms is None else block.head_norms.to(device)
        self.window = block.window
        self.qkv = choose(TritonLinear(block.qkv, device), self.attention_norm)
        self.output = choose(TritonLinear(block.output, device), None)
        self.gate_up = choose(TritonLinear(block.gate_up, device), self.mlp_norm)
        self.down = choose(TritonLinear(block.down, device), None)


class _CapturedStep(NamedTuple):
    graph: torch.cuda.CUDAGraph
    hidden: Tensor
    tiles: Tensor


class GpuStage:
    def __init__(self, blocks: Iterable[Block], geometry: Geometry, device: torch.device, choose: Choose) -> None:
        self._device = device
        # Triton launches on the current device, wherever its tensors are.
        with torch.cuda.device(device):
            self._blocks = [_GpuBlock(block, geometry.epsilon, device, choose) for block in blocks]
            torch.cuda.empty_cache()  # What repacking left, which another model in another process may need.
        self._attention, self._cache_shape = Attention(geometry, device), geometry.cache_shape(len(self._blocks))
        self._caches: dict[int, Tensor] = {}
        self._recorder = Recorder(device)
        self._replays: dict[int, _CapturedStep] = {}
        self.graph_problem = ""

    def run(self, hidden: Tensor, steps: Sequence[Step]) -> Tensor:
        """The residual stream after these blocks, from a copy on the CPU. It lasts until the next call."""
        for slot in {step.slot for step in steps} - self._caches.keys():
            self._caches[slot] = torch.empty(self._cache_shape, dtype=linear.ACTIVATIONS, device=self._device)
        tiles, decoding = self._attention.tiles(steps, self._caches), len(hidden) == len(steps)
        with torch.cuda.device(self._device):
            if decoding and len(steps) in self._replays:
                return self._replay(self._replays[len(steps)], hidden, tiles)
            result = hidden.to(self._device)
            self._launch(result, tiles.to(self._device))
            if decoding and not self.graph_problem:
                self._record(hidden, tiles, result)
            return result

    def release(self, slot: int) -> None:
        self._caches.pop(slot, None)

    def _launch(self, hidden: Tensor, tiles: Tensor) -> None:
        for number, block in enumerate(self._blocks):
            projected = block.qkv.forward_normed(hidden, block.attention_norm)
            attended = self._attention(projected, tiles, number, block.head_norms, block.window)
            block.output.add_to_residual(attended, hidden)
            block.down.add_to_residual(block.gate_up.forward_normed(hidden, block.mlp_norm), hidden)

    def _replay(self, replay: _CapturedStep, hidden: Tensor, tiles: Tensor) -> Tensor:
        replay.hidden.copy_(hidden)
        replay.tiles.copy_(tiles)
        replay.graph.replay()
        return replay.hidden

    def _record(self, hidden: Tensor, tiles: Tensor, expected: Tensor) -> None:
        """Keep a graph for this batch size if it repeats the step just taken, which rewrites the same cache rows."""
        try:
            inputs = hidden.to(self._device), tiles.to(self._device)
            earlier = next((replay.graph for replay in self._replays.values()), None)
            replay = _CapturedStep(self._recorder.capture(lambda: self._launch(*inputs), earlier), *inputs)
            if not torch.equal(self._replay(replay, hidden, tiles).nan_to_num(), expected.nan_to_num()):
                raise ArithmeticError("A replayed step differs from the step itself.")
            self._replays[len(hidden)] = replay
        except Exception as error:  # Whatever stops a capture, plain launches have just worked.
            self.graph_problem = describe_failure(error)
            log.warning("Decoding on %s without a CUDA graph, which is slower. %s", self._device, self.graph_problem)
