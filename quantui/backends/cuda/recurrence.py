# mypy: disable-error-code="import-untyped,import-not-found"
"""Launches the convolutions and recurrences. `start` is where a node's share of a slot's state begins."""

import triton
from torch import Tensor

from quantui.backends.cuda import recurrence_kernels as kernels
from quantui.backends.cuda.batch import Batch, strided
from quantui.models.graph import Curve

_TILE_CHANNELS = 128
_TILE_STATE = 4096  # 32 registers of each thread.


def convolve(start: int, taps: Tensor, bias: Tensor | None, curve: Curve, batch: Batch, x: Tensor) -> Tensor:
    (channels, _, count), tiles = taps.shape, batch.tiles()
    x, outputs = x.float(), taps.new_empty(len(x), channels)
    launch = kernels.convolve[len(tiles), triton.cdiv(channels, _TILE_CHANNELS)]
    sizes = channels, count, int(curve), triton.next_power_of_2(count), _TILE_CHANNELS
    launch(*strided(x), tiles, taps, bias, outputs, start, *sizes)
    return outputs


def recur(start: int, key_heads: int, log_decays: Tensor, step_bias: Tensor, batch: Batch, *inputs: Tensor) -> Tensor:
    heads, tiles, outputs = len(log_decays), batch.tiles(), log_decays.new_empty(inputs[2].shape)
    key_dim, value_dim = inputs[1].shape[1] // key_heads, inputs[2].shape[1] // heads
    tile_key = triton.next_power_of_2(key_dim)
    tile_value = min(triton.next_power_of_2(value_dim), _TILE_STATE // tile_key)
    sources = [argument for rows in [*(each.float() for each in inputs), None][:5] for argument in strided(rows)]
    launch = kernels.recur[len(tiles), heads, triton.cdiv(value_dim, tile_value)]
    sizes = heads, key_heads, key_dim, value_dim, tile_key, tile_value
    launch(*sources, tiles, log_decays, step_bias, outputs, start, *sizes)
    return outputs
