# mypy: disable-error-code="import-untyped,import-not-found"
"""Attention on a GPU: how a pass is cut into tiles, and the launches for one block."""

from collections.abc import Mapping, Sequence

import torch
import triton
from torch import Tensor

from quantui.backends.cuda import linear
from quantui.backends.cuda.attention_kernels import attend, join_splits, rotate_and_cache
from quantui.backends.cuda.blocks import Geometry
from quantui.backends.decoder import Step

_SMALLEST_DOT = 16
_PROMPT_QUERIES = 64
_BUSY_PROGRAMS = 256  # About two for each multiprocessor of a large GPU.
_MOST_SPLITS = 32


class Attention:
    def __init__(self, geometry: Geometry, device: torch.device) -> None:
        self._geometry, self._rotations = geometry, geometry.rotations.to(device)
        self._sharing = geometry.heads // geometry.kv_heads
        self._prompt_tokens = max(1, _PROMPT_QUERIES // self._sharing)

    def tiles(self, steps: Sequence[Step], caches: Mapping[int, Tensor]) -> Tensor:
        """The table that `attention_kernels` describes, on the CPU."""
        tiles, row = [], 0
        for slot, position, tokens, *_ in steps:
            for first in range(0, len(tokens), self._prompt_tokens):
                count = min(self._prompt_tokens, len(tokens) - first)
                tiles.append((caches[slot].data_ptr(), position + first, row + first, count))
            row += len(tokens)
        return torch.tensor(tiles)

    def __call__(self, projected: Tensor, tiles: Tensor, block: int, head_norms: Tensor | None, window: int) -> Tensor:
        """Caches the keys and values in `projected`, and gives [tokens, heads * head size]."""
        geometry, tokens, context = self._geometry, len(projected), len(self._rotations)
        sizes = heads, kv_heads, head_dim = geometry.heads, geometry.kv_heads, geometry.head_dim
        decoding = tokens == len(tiles)
        tile_tokens = 1 if decoding else self._prompt_tokens
        tile_dim = _dot_size(head_dim)
        queries, mixed = (projected.new_empty(tokens, heads * head_dim, dtype=linear.ACTIVATIONS) for _ in range(2))
        tensors = projected, tiles, self._rotations, head_norms, geometry.epsilon, queries
        launch = rotate_and_cache[len(tiles), heads + 2 * kv_heads]
        launch(*tensors, block, context, *sizes, triton.next_power_of_2(tile_tokens), tile_dim // 2)

        # A few tokens would leave most of the GPU idle, so their keys are shared out among more programs.
        wanted = min(triton.cdiv(_BUSY_PROGRAMS, tokens * kv_heads), triton.cdiv(context, 64), _MOST_SPLITS)
        splits = triton.next_power_of_2(wanted) if decoding else 1
        parts, log_totals = mixed, None
        if splits > 1:
            parts, log_totals = (projected.new_empty(tokens * heads, splits, width) for width in (head_dim, 1))
        tile = _dot_size(tile_tokens * self._sharing), 64 if head_dim <= 128 else 32, tile_dim
        launch = attend[len(tiles), kv_heads, splits]
        launch(queries, tiles, parts, log_totals, block, context, window, *sizes, *tile, num_stages=2)
        if splits > 1:
            join_splits[tokens * heads,](parts, log_totals, mixed, head_dim, splits, tile_dim)
        return mixed


def _dot_size(size: int) -> int:
    return max(_SMALLEST_DOT, triton.next_power_of_2(size))
