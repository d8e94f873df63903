"""Blocks that no GPU has room for: plain torch in float32, around the CPU's own kernels."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, scaled_dot_product_attention, silu

from quantui.backends.cuda.blocks import Block, Geometry, Stack
from quantui.backends.decoder import Step
from quantui.backends.in_torch import Prepare


class _CpuBlock:
    def __init__(self, block: Block, prepare: Prepare) -> None:
        def linears(stack: Stack) -> list[Callable[[Tensor], Tensor]]:
            return list(map(prepare, stack.parts, stack.biases))

        self.attention_norm, self.mlp_norm = block.attention_norm, block.mlp_norm
        self.head_norms, self.window = block.head_norms, block.window
        self.qkv, (self.output,) = linears(block.qkv), linears(block.output)
        (self.gate, self.up), (self.down,) = linears(block.gate_up), linears(block.down)


class CpuStage:
    def __init__(self, blocks: Iterable[Block], geometry: Geometry, prepare: Prepare) -> None:
        self._geometry, self._prepare = geometry, prepare
        self._blocks = [_CpuBlock(block, prepare) for block in blocks]
        self._caches: dict[int, Tensor] = {}

    def run(self, hidden: Tensor, steps: Sequence[Step]) -> Tensor:
        for slot in {step.slot for step in steps} - self._caches.keys():
            self._caches[slot] = torch.empty(self._geometry.cache_shape(len(self._blocks)))
        lengths = [len(step.tokens) for step in steps]
        for number, block in enumerate(self._blocks):
            normed = self._norm(hidden, block.attention_norm)
            projected = (linear(normed).unflatten(1, (-1, self._geometry.head_dim)) for linear in block.qkv)
            sequences = zip(steps, *(each.split(lengths) for each in projected), strict=True)
            hidden = hidden + block.output(torch.cat([self._attend(number, *sequence) for sequence in sequences]))
            normed = self._norm(hidden, block.mlp_norm)
            hidden += block.down(silu(block.gate(normed)) * block.up(normed))
        return hidden

    def release(self, slot: int) -> None:
        self._caches.pop(slot, None)

    def _attend(self, number: int, step: Step, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        block, cache = self._blocks[number], self._caches[step.slot][number]
        first, end = step.position, step.position + len(step.tokens)
        if block.head_norms is not None:
            queries, keys = map(self._norm, (queries, keys), block.head_norms)
        cosine, sine = self._geometry.rotations[first:end, None].chunk(2, dim=-1)

        def rotated(vectors: Tensor) -> Tensor:
            low, high = vectors.chunk(2, dim=-1)
            return torch.cat([low * cosine - high * sine, high * cosine + low * sine], dim=-1).transpose(0, 1)

        cache[0, :, first:end], cache[1, :, first:end] = rotated(keys), values.transpose(0, 1)
        earliest = max(0, first - block.window + 1)
        age = torch.arange(first, end)[:, None] - torch.arange(earliest, end)
        keys, values = cache[:, None, :, earliest:end]
        visible = (age >= 0) & (age < block.window)
        mixed = scaled_dot_product_attention(rotated(queries)[None], keys, values, visible, enable_gqa=True)
        return mixed[0].transpose(0, 1).flatten(1)

    def _norm(self, values: Tensor, weight: Tensor) -> Tensor:
        return rms_norm(values, weight.shape, weight, self._geometry.epsilon)
