# mypy: disable-error-code="import-untyped,import-not-found,no-untyped-def,assignment,misc"
# ruff: noqa: RUF005
# Triton builds tuples by adding to them, which neither checker expects.
"""The Triton kernel for a linear layer and one token. `linear_kernels` describes the weights' layout."""

import triton
import triton.language as tl

from quantui.backends.cuda.linear_kernels import end_to_end, finish
from quantui.backends.cuda.primitives import dot_bytes


@triton.jit
def _fetch_rows(
    words,
    scales,
    zeros,
    first,
    ROWS: tl.constexpr,
    CHUNKS: tl.constexpr,
    GROUPS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_CHUNKS: tl.constexpr,
):
    """[rows, chunks, 16 bytes], with each chunk's scale and zero point.

    They are loaded in fewer axes, which leaves every version of Triton one way to share them among the threads.
    """
    ITEMS: tl.constexpr = 8 if scales is None else 4
    place = tl.arange(0, TILE_ROWS * TILE_CHUNKS)
    row, chunk = place // TILE_CHUNKS, place % TILE_CHUNKS
    live = ((chunk < CHUNKS) | (CHUNKS == TILE_CHUNKS)) & (first + row * (ROWS % TILE_ROWS != 0) < ROWS)
    words += first.to(tl.int64) * (CHUNKS * ITEMS)
    places = words + ((row * CHUNKS + chunk)[:, None] * ITEMS + tl.arange(0, ITEMS)[None, :])
    packed, scale, zero = tl.load(places, live[:, None], 0, eviction_policy="evict_first"), 1.0, 0
    # The hint stops a thread from loading its neighbours' scales, and passing them on through shared memory.
    group = tl.max_contiguous(row * GROUPS + chunk // (CHUNKS // GROUPS), 1)
    if scales is not None:
        scale = tl.reshape(tl.load(scales + first * GROUPS + group, live, 0.0), TILE_ROWS, TILE_CHUNKS, 1)
    if zeros is not None:
        zero = tl.reshape(tl.load(zeros + first * GROUPS + group, live, 0), TILE_ROWS, TILE_CHUNKS, 1)
    return tl.reshape(packed, TILE_ROWS, TILE_CHUNKS, ITEMS), scale, zero


@triton.jit
def _eight(first, live):
    """Floats from `first` on. In two loads, since Triton would share one between two threads."""
    places = first + tl.arange(0, 4)[None, None, :]
    return end_to_end(tl.load(places, live, 0.0), tl.load(places + 4, live, 0.0)).to(tl.float32)


@triton.jit
def _as_int16(values, PLANES: tl.constexpr):
    """Rounds each chunk to a unit of its own. Gives pairs in the order of a word's codes, the unit and their total."""
    ROUNDER: tl.constexpr = 1.5 * 2**23  # Beside it, a float's low bits are an integer.
    largest = tl.abs(values[0])
    for plane in tl.static_range(1, PLANES):
        largest = tl.maximum(largest, tl.abs(values[plane]))
    # A power of two, so that bf16 is nearly always exact. The margin keeps the largest from rounding up to 2^15.
    largest = tl.maximum(tl.max(largest, 2, keep_dims=True), 1e-30) * (1 + 2**-12)
    exponent = largest.to(tl.int32, bitcast=True) & 0x7F800000
    inverse = (0x7F000000 - exponent).to(tl.float32, bitcast=True) * 2**14
    total, even, odd = tl.zeros_like(values[0]), (), ()
    for plane in tl.static_range(PLANES):
        rounded = values[plane] * inverse + ROUNDER
        total += rounded - ROUNDER
        low, high = tl.split(tl.reshape(rounded.to(tl.int32, bitcast=True), (1, rounded.shape[1], 4, 2)))
        even, odd = even + (low,), odd + (high,)
    pairs = ()
    for plane in tl.static_range(PLANES // 2):
        low, high = even[plane + PLANES // 2] << 16, odd[plane + PLANES // 2] << 16
        pairs = pairs + (even[plane] & 0xFFFF | low, odd[plane] & 0xFFFF | high)
    return pairs, exponent.to(tl.float32, bitcast=True) * 2**-14, tl.sum(total, 2, keep_dims=True)


@triton.jit
def vector_product(
    inputs,
    norm,
    epsilon,
    chosen,
    words,
    scales,
    zeros,
    bias,
    outputs,
    share,
    alpha,
    limit,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PLANES: tl.constexpr,
    GROUP: tl.constexpr,
    MID_CODE: tl.constexpr,
    CURVE: tl.constexpr,
    REPEATS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_CHUNKS: tl.constexpr,
):
    """One token, which stays in registers while tiles of whole rows stream past. A thread takes 16 bytes of each row.

    Codes meet the token as integers: to convert them would take more instructions than a GPU can issue meanwhile.
    """
    CHUNKS: tl.constexpr = COLUMNS // (8 * PLANES)
    GROUPS: tl.constexpr = COLUMNS // GROUP
    token, start, stride = tl.program_id(0), tl.program_id(1) * TILE_ROWS, tl.num_programs(1) * TILE_ROWS
    if chosen is not None:
        skipped = tl.load(chosen + token).to(tl.int64) * ROWS
        words += skipped * (COLUMNS // PLANES)
        if scales is not None:
            scales += skipped * GROUPS
        if zeros is not None:
            zeros += skipped * GROUPS
        if bias is not None:
            bias += skipped
    if scales is not None:
        words = words.to(tl.pointer_type(tl.int32))
    chunk = tl.arange(0, TILE_CHUNKS)[None, :, None]
    packed, scale, zero = _fetch_rows(words, scales, zeros, start, ROWS, CHUNKS, GROUPS, TILE_ROWS, TILE_CHUNKS)
    column = chunk // (CHUNKS // GROUPS) * GROUP + chunk % (CHUNKS // GROUPS) * 8
    in_row, gains = (chunk < CHUNKS) | (CHUNKS == TILE_CHUNKS), ()
    if norm is not None:
        for plane in tl.static_range(PLANES):
            gains = gains + (_eight(norm + column + plane * (GROUP // PLANES), in_row),)

    inputs += token // REPEATS * COLUMNS
    values, squares, factor = (), tl.zeros((1, TILE_CHUNKS, 8), tl.float32), 1.0
    for plane in tl.static_range(PLANES):
        own = _eight(inputs + column + plane * (GROUP // PLANES), in_row)
        if norm is not None:
            squares += own * own
            own *= gains[plane]
        values = values + (own,)
    if norm is not None:
        factor = tl.rsqrt(tl.sum(tl.sum(tl.sum(squares, 2), 1), 0) / COLUMNS + epsilon)
    if scales is not None:
        pairs, unit, total = _as_int16(values, PLANES)

    for first in range(start, ROWS, stride):
        if scales is None:
            sums = tl.sum(packed.to(tl.float32) * values[0], 2, keep_dims=True)
        else:
            dots = dot_bytes(pairs[0], pairs[1], packed if PLANES == 2 else packed & 0x0F0F0F0F, tl.zeros_like(packed))
            if PLANES == 4:
                dots = dot_bytes(pairs[2], pairs[3], packed >> 4 & 0x0F0F0F0F, dots)
            middle = MID_CODE if zeros is None else zero.to(tl.float32)
            sums = (tl.sum(dots, 2, keep_dims=True).to(tl.float32) - middle * total) * (unit * scale.to(tl.float32))
        packed, scale, zero = _fetch_rows(
            words, scales, zeros, first + stride, ROWS, CHUNKS, GROUPS, TILE_ROWS, TILE_CHUNKS
        )
        result = tl.reshape(tl.sum(sums, 1), (1, TILE_ROWS)) * factor
        finish(result, token, True, first, bias, outputs, share, alpha, limit, ROWS, CURVE)
