# mypy: disable-error-code="import-untyped,import-not-found"
"""Attention on a GPU: how one block's work is cut into programs, and their launches."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from quantui.backends.cuda import linear
from quantui.backends.cuda.attention_kernels import attend, join_splits, rotate_and_cache
from quantui.backends.cuda.batch import Batch, strided
from quantui.backends.cuda.linear import Norm
from quantui.models.graph import Remember

_SMALLEST_DOT = 16
_BUSY_PROGRAMS = 256  # About two for each multiprocessor of a large GPU.
_MOST_SPLITS = 32


class Cache(NamedTuple):
    """One `Remember`'s share of a slot's cache, laid out as `attention_kernels` describes."""

    held: Remember
    has_values: bool
    """Otherwise a value is the start of its key."""
    context: int
    start: int
    """In units of 16 elements for each position, which tells the compiler that it is aligned."""

    @property
    def end(self) -> int:
        return self.start + triton.cdiv(
            self.held.heads * (self.held.key_dim + self.has_values * self.held.value_dim), 16
        )

    @property
    def elements_to_end(self) -> int:
        return 16 * self.end * self.context


class Rotation(NamedTuple):
    table: Tensor
    """[context, turned channels]."""
    neighbours: bool
    axes: Tensor | None = None
    """Under M-RoPE, which of a token's places each of the table's channels follows."""


class Attention:
    def __init__(
        self,
        cache: Cache,
        heads: int,
        scale: float,
        sinks: Tensor | None = None,
        norms: Sequence[Norm | None] = (),
        rotation: Rotation | None = None,
        sees_ahead: bool = False,
    ) -> None:
        """`norms` are for each head of the queries, keys and values. They come before the rotation."""
        self._cache, self._heads, self._scale, self._sinks, self._rotation = cache, heads, scale, sinks, rotation
        self._norms, self._sees_ahead = [*norms, None, None, None][:3], sees_ahead
        held = cache.held
        # Wider heads leave room in shared memory for fewer queries and keys.
        queries, self._tile_keys = (64, 64) if held.key_dim <= 128 else (64, 32) if held.key_dim <= 256 else (16, 16)
        self._sharing = max(count for count in range(1, queries + 1) if heads // held.heads % count == 0)
        self._prompt_tokens = queries // self._sharing

    def __call__(self, batch: Batch, *inputs: Tensor) -> Tensor:
        """Of queries, and any keys and values that are not cached yet. Gives [tokens, heads * value size]."""
        (held, has_values, context, start), heads, tokens = self._cache, self._heads, len(inputs[0])
        tile_tokens = 1 if batch.decoding else self._prompt_tokens
        tiles, sizes = batch.tiles(tile_tokens), (heads, held.heads, held.key_dim, held.value_dim)
        queries, mixed = (inputs[0].new_empty(tokens, heads * size, dtype=linear.ACTIVATIONS) for size in sizes[2:])
        sources = [
            argument
            for rows, norm in zip([*inputs, None, None], self._norms, strict=False)
            for argument in (*strided(rows), *(norm or (None, 0.0)))
        ]
        table, neighbours, axes = self._rotation or (None, False, None)
        each_token = batch.tiles(1) if self._sees_ahead or axes is not None else None
        turning = 0 if table is None else table.shape[1], neighbours
        tile = triton.next_power_of_2(tile_tokens), triton.next_power_of_2(held.key_dim)
        launch = rotate_and_cache[len(tiles), heads + (len(inputs) - 1) * held.heads]
        launch(*sources, tiles, each_token, table, axes, queries, start, context, *sizes, *turning, *tile)

        # A few tokens would leave most of the GPU idle, so their keys are shared out among more programs.
        groups, window = heads // self._sharing, min(held.window or context, context)
        wanted = min(triton.cdiv(_BUSY_PROGRAMS, tokens * groups), triton.cdiv(window, 64), _MOST_SPLITS)
        splits = triton.next_power_of_2(wanted) if batch.decoding else 1
        parts, log_totals = mixed, None
        if splits > 1:
            parts, log_totals = (
                mixed.new_empty(tokens * heads, splits, width, dtype=torch.float32) for width in (held.value_dim, 1)
            )
        tile_dim, rest = _dot_size(held.value_dim), _dot_size(held.key_dim - held.value_dim)
        tile_sizes = _dot_size(tile_tokens * self._sharing), self._tile_keys, tile_dim, rest
        tensors = queries, tiles, each_token if self._sees_ahead else None, self._sinks, parts, log_totals
        launch = attend[len(tiles), groups, splits]
        arguments = *tensors, self._scale, start, context, window, *sizes, has_values, self._sharing, *tile_sizes
        launch(*arguments, num_stages=2)
        if splits > 1:
            join_splits[tokens * heads,](parts, log_totals, mixed, held.value_dim, splits, tile_dim)
        return mixed


def _dot_size(size: int) -> int:
    return triton.next_power_of_2(max(_SMALLEST_DOT, size))
