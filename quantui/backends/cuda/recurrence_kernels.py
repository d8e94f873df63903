# mypy: disable-error-code="import-untyped,import-not-found,no-untyped-def"
"""Triton kernels for the operations that carry a state from token to token.

A tile is a whole step, whose tokens a program takes in turn. The state counts as zero at position 0.
"""

import triton
import triton.language as tl

from quantui.backends.cuda.attention_kernels import read_tile
from quantui.backends.cuda.linear_kernels import curved


@triton.jit
def _last_values(inputs, stride, earlier, position, token, live, CHANNELS: tl.constexpr, TAPS: tl.constexpr):
    """[taps, channels], of tokens counted from the step's first. Those before it come from the state."""
    new = tl.load(inputs + token * stride, live & (token >= 0), 0.0)
    return new + tl.load(earlier + (token + TAPS - 1) * CHANNELS, live & (token < 0) & (token >= -position), 0.0)


@triton.jit(do_not_specialize=["start"])
def convolve(
    inputs,
    stride,
    tiles,
    taps,
    bias,
    outputs,
    start,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    CURVE: tl.constexpr,
    TILE_TAPS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
):
    """The state is the last inputs: [taps - 1, channels]."""
    state, position, first_row, count = read_tile(tiles, outputs, 1)
    tap = tl.arange(0, TILE_TAPS)[:, None]
    channel = tl.program_id(1) * TILE_CHANNELS + tl.arange(0, TILE_CHANNELS)[None, :]
    live = (tap < TAPS) & (channel < CHANNELS)
    inputs += first_row.to(tl.int64) * stride + channel
    outputs += first_row.to(tl.int64) * CHANNELS + channel
    earlier, weights = state + start + channel, tl.load(taps + channel * TAPS + tap, live, 0.0)
    for token in range(count):
        values = _last_values(inputs, stride, earlier, position, token + 1 - TAPS + tap, live, CHANNELS, TAPS)
        sums = tl.sum(values * weights, 0, keep_dims=True)
        if bias is not None:
            sums += tl.load(bias + channel, channel < CHANNELS, 0.0)
        tl.store(outputs + token * CHANNELS, curved(sums, CURVE), channel < CHANNELS)
    carried = live & (tap < TAPS - 1)
    last = _last_values(inputs, stride, earlier, position, count + 1 - TAPS + tap, carried, CHANNELS, TAPS)
    tl.debug_barrier()  # One thread overwrites what another has to read.
    tl.store(earlier + tap * CHANNELS, last, carried)


@triton.jit(do_not_specialize=["start"])
def recur(
    queries,
    query_stride,
    keys,
    key_stride,
    values,
    value_stride,
    steps,
    step_stride,
    rates,
    rate_stride,
    tiles,
    log_decays,
    step_bias,
    outputs,
    start,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    TILE_KEY: tl.constexpr,
    TILE_VALUE: tl.constexpr,
):
    """Some value channels of one head, which stay in registers. The state is [heads, key size, value size]."""
    memory, position, first_row, count = read_tile(tiles, outputs, 1)
    head, of_key = tl.program_id(1), tl.arange(0, TILE_KEY)[:, None]
    of_value = tl.program_id(2) * TILE_VALUE + tl.arange(0, TILE_VALUE)[None, :]
    in_key, in_value = of_key < KEY_DIM, of_value < VALUE_DIM
    key_channel, value_channel = head // (HEADS // KEY_HEADS) * KEY_DIM + of_key, head * VALUE_DIM + of_value
    places = memory + start + (head * KEY_DIM + of_key) * VALUE_DIM + of_value
    state = tl.where(position > 0, tl.load(places, in_key & in_value, 0.0), 0.0)
    decay_rate, bias = tl.exp(tl.load(log_decays + head)), tl.load(step_bias + head)
    for token in range(count):
        row = (first_row + token).to(tl.int64)
        raw = tl.load(steps + row * step_stride + head) + bias
        small = tl.exp(-tl.abs(raw))  # 1 + small would round most of it away.
        step = tl.maximum(raw, 0.0) + tl.where(small < 1e-3, small - 0.5 * small * small, tl.log(1 + small))
        key = tl.load(keys + row * key_stride + key_channel, in_key, 0.0)
        value = tl.load(values + row * value_stride + value_channel, in_value, 0.0)
        state *= tl.exp(-decay_rate * step)
        if rates is None:
            state += key * (step * value)
        else:
            rate = 1 / (1 + tl.exp(-tl.load(rates + row * rate_stride + head)))
            state += key * (rate * (value - tl.sum(key * state, 0, keep_dims=True)))
        recalled = tl.sum(tl.load(queries + row * query_stride + key_channel, in_key, 0.0) * state, 0, keep_dims=True)
        tl.store(outputs + row * (HEADS * VALUE_DIM) + value_channel, recalled, in_value)
    tl.store(places, state, in_key & in_value)
