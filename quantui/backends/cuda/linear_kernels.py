# mypy: disable-error-code="import-untyped,import-not-found,no-untyped-def"
"""Triton kernels for a linear layer and many tokens, with the norm before it and the gate or residual sum after it.

A row of weights is a run of 16-bit halves. Each group's columns are cut into `PLANES` equal runs, and half h of the
group holds column h of every run, lowest bits first. So one mask takes two adjacent columns out of a register.
Float weights are the case of one plane and no scales.

Experts' matrices lie one after another. Each row of their input is then used `REPEATS` times, once for each expert
that its token chose, and there is a row of output for each use.
"""

import triton
import triton.language as tl

from quantui.backends.cuda.primitives import nibbles_over_128
from quantui.models.graph import Curve

_IDENTITY, _SILU, _GELU_TANH, _CLAMPED_SILU = (
    tl.constexpr(int(curve)) for curve in (Curve.IDENTITY, Curve.SILU, Curve.GELU_TANH, Curve.CLAMPED_SILU)
)


@triton.jit
def curved(x, CURVE: tl.constexpr):
    if CURVE == _SILU:
        x *= tl.sigmoid(x)
    elif CURVE == _GELU_TANH:
        x *= tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif CURVE != _IDENTITY:
        x = tl.sigmoid(x)
    return x


@triton.jit
def finish(sums, token, live, first_row, bias, outputs, share, alpha, limit, ROWS: tl.constexpr, CURVE: tl.constexpr):
    """Stores `sums`, [tokens, rows], or adds a `share` of them. Given a curve, gate and up rows alternate."""
    TILE: tl.constexpr = sums.shape[1]
    WIDTH: tl.constexpr = ROWS if CURVE is None else ROWS // 2
    row = first_row + tl.arange(0, TILE)[None, :]
    if bias is not None:
        sums += tl.load(bias + row, row < ROWS, 0.0)
    if CURVE is not None:
        gate, up = tl.split(tl.reshape(sums, (sums.shape[0], TILE // 2, 2)))
        if CURVE == _CLAMPED_SILU:
            gate = tl.minimum(gate, limit)
            sums = gate * tl.sigmoid(alpha * gate) * (tl.minimum(tl.maximum(up, -limit), limit) + 1)
        else:
            sums = curved(gate, CURVE) * up
        row = first_row // 2 + tl.arange(0, TILE // 2)[None, :]
    places, live = outputs + token * WIDTH + row, live & (row < WIDTH)
    if share is None:
        tl.store(places, sums.to(outputs.dtype.element_ty), live)
    else:  # No other program adds to these places. An atomic sum spares the wait for a load.
        tl.atomic_add(places, sums * share, live, sem="relaxed")


@triton.jit
def end_to_end(first, second):
    """Along the last axis. It moves nothing between threads."""
    both = tl.join(first, second)
    if len(first.shape) == 2:
        joined = tl.reshape(tl.permute(both, 0, 2, 1), first.shape[0], 2 * first.shape[1])
    else:
        joined = tl.reshape(tl.permute(both, 0, 1, 3, 2), first.shape[0], first.shape[1], 2 * first.shape[2])
    return joined


@triton.jit
def _steps(packed, zero, PLANES: tl.constexpr):
    """A group's `code - zero` in bf16, by way of values that it holds exactly."""
    zero = tl.cast(tl.cast(zero, tl.float32), tl.bfloat16)
    first, second = nibbles_over_128(packed, 0), nibbles_over_128(packed, 4)
    third, fourth = nibbles_over_128(packed, 8), nibbles_over_128(packed, 12)
    if PLANES == 2:
        steps = end_to_end((second - 136) * 16 + first, (fourth - 136) * 16 + third) - zero
    else:
        steps = end_to_end(end_to_end(first, second), end_to_end(third, fourth)) - (zero + 128)
    return steps


@triton.jit(do_not_specialize=["tokens"])
def matrix_product(
    inputs,
    tokens,
    order,
    bounds,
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
    TILE_TOKENS: tl.constexpr,
    SPLITS: tl.constexpr,
):
    """Many tokens on the tensor cores. bf16 holds `code - zero` exactly, so scales apply to each group's sums.

    `order` lists the rows of output by expert, and `bounds` says where in it each expert's begin. With `SPLITS`, that
    many groups are multiplied side by side, which keeps the memory busy when there are few tiles.
    """
    GROUPS: tl.constexpr = COLUMNS // GROUP
    RUN: tl.constexpr = GROUP // PLANES
    # Triton would pass a shorter run through shared memory, which costs a small batch more than to pad it.
    DEPTH: tl.constexpr = 16 if RUN < 16 and SPLITS > 1 else RUN
    token = tl.program_id(0) * TILE_TOKENS + tl.arange(0, TILE_TOKENS)
    if order is None:
        present = token < tokens
    else:
        begin, end = tl.load(bounds + tl.program_id(2)), tl.load(bounds + tl.program_id(2) + 1)
        if begin + tl.program_id(0) * TILE_TOKENS >= end:
            return
        present = begin + token < end
        token = tl.load(order + begin + token, present, 0)
        skipped = tl.program_id(2).to(tl.int64) * ROWS
        words += skipped * (COLUMNS // PLANES)
        if scales is not None:
            scales += skipped * GROUPS
        if zeros is not None:
            zeros += skipped * GROUPS
        if bias is not None:
            bias += skipped
    first_row = tl.program_id(1) * TILE_ROWS
    row, across = tl.arange(0, TILE_ROWS)[:, None], tl.arange(0, DEPTH)[None, :]
    down = tl.arange(0, PLANES * DEPTH)[:, None]
    live = (first_row + row < ROWS) | (ROWS % TILE_ROWS == 0)
    words += first_row.to(tl.int64) * (COLUMNS // PLANES) + row * (COLUMNS // PLANES) + across
    inputs += (token // REPEATS * COLUMNS)[None, :] + (down // DEPTH * RUN + down % DEPTH)
    split = tl.arange(0, 1)[:, None] if SPLITS == 1 else tl.arange(0, SPLITS)[:, None, None]
    sums = tl.zeros((TILE_ROWS, TILE_TOKENS) if SPLITS == 1 else (SPLITS, TILE_ROWS, TILE_TOKENS), tl.float32)
    place = (first_row + row) * GROUPS + split
    if scales is not None:
        coming = tl.load(scales + place, live & (split < GROUPS), 0.0)
    for first in range(0, GROUPS, SPLITS):
        group = first + split
        in_row = (group < GROUPS) | (GROUPS % SPLITS == 0)
        packed = tl.load(words + group * RUN, live & in_row & (across < RUN), 0)
        values = tl.load(inputs + group * GROUP, present[None, :] & in_row & (down % DEPTH < RUN), 0.0)
        if scales is None:
            sums = tl.dot(packed.to(values.dtype), values, sums)
        else:
            scale = coming  # Triton fetches only what it multiplies ahead by itself.
            coming = tl.load(scales + place + first + SPLITS, live & (group + SPLITS < GROUPS), 0.0)
            zero = MID_CODE if zeros is None else tl.load(zeros + place + first, live & in_row, 0).to(tl.float32)
            if zeros is None or SPLITS == 1:
                own = tl.dot(_steps(packed, zero, PLANES).to(values.dtype), values)
            else:  # Zero points would send the splits' codes through shared memory a second time.
                steps = _steps(packed, MID_CODE, PLANES).to(values.dtype)
                own = tl.dot(steps, values) + (MID_CODE - zero) * tl.dot(tl.full(steps.shape, 1, steps.dtype), values)
            sums += own * scale.to(tl.float32)
    total = tl.trans(sums if SPLITS == 1 else tl.sum(sums, 0))
    finish(total, token[:, None], present[:, None], first_row, bias, outputs, share, alpha, limit, ROWS, CURVE)


@triton.jit
def rms_norm(inputs, norm, epsilon, outputs, COLUMNS: tl.constexpr, TILE: tl.constexpr):
    start, column = tl.program_id(0) * COLUMNS, tl.arange(0, TILE)
    live = column < COLUMNS
    gains = tl.load(norm + column, live, 0.0)
    values = tl.load(inputs + start + column, live, 0.0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values) / COLUMNS + epsilon) * gains
    tl.store(outputs + start + column, values.to(outputs.dtype.element_ty), live)
