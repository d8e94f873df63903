# mypy: disable-error-code="import-untyped,import-not-found,no-untyped-def"
"""Triton kernels for a linear layer, with the norm before it and the gate or residual sum after it.

A row of codes is a run of int32 words. Each group's columns are cut into `PLANES` equal runs, and word w of the
group holds column w of every run, lowest bits first. So one mask takes adjacent columns out of adjacent words.
Float weights are the case of one plane and no scales.

Experts' matrices lie one after another. Each row of their input is then used `REPEATS` times, once for each expert
that its token chose, and there is a row of output for each use.
"""

import triton
import triton.language as tl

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
def _finish(sums, token, live, first_row, bias, outputs, share, alpha, limit, ROWS: tl.constexpr, CURVE: tl.constexpr):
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
    if share is not None:
        sums = sums * share + tl.load(places, live, 0.0)
    tl.store(places, sums.to(outputs.dtype.element_ty), live)


@triton.jit
def _times_code(packed, values, BITS: tl.constexpr, FIRST_BIT: tl.constexpr, SHIFT: tl.constexpr):
    """`code * values * 2^(64 - 149)`, in one AND and one FMA.

    A masked code, read as a float, is a denormal that is exactly proportional to it. Converting it would take more
    instructions than a GPU can issue while the weights stream in.
    """
    codes = (packed >> SHIFT) & (((1 << BITS) - 1) << (FIRST_BIT - SHIFT))
    return codes.to(tl.float32, bitcast=True) * (values * 2.0 ** (64 - FIRST_BIT + SHIFT))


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
    """One token against `TILE_ROWS` rows. A thread takes a chunk of four words from each row.

    In this order of axes, Triton gives every load the same layout, and the loop needs no shared memory.
    """
    BITS: tl.constexpr = 32 // PLANES
    CHUNKS: tl.constexpr = COLUMNS // (4 * PLANES)
    GROUP_CHUNKS: tl.constexpr = GROUP // (4 * PLANES)
    token, first_row = tl.program_id(0), tl.program_id(1) * TILE_ROWS
    inputs += token // REPEATS * COLUMNS
    if chosen is not None:
        skipped = tl.load(chosen + token).to(tl.int64) * ROWS
        words += skipped * (COLUMNS // PLANES)
        if scales is not None:
            scales += skipped * (COLUMNS // GROUP)
        if zeros is not None:
            zeros += skipped * (COLUMNS // GROUP)
        if bias is not None:
            bias += skipped
    words += first_row.to(tl.int64) * (4 * CHUNKS)
    row, word = tl.arange(0, TILE_ROWS)[:, None, None], tl.arange(0, 4)[None, None, :]
    sums = tl.zeros((TILE_ROWS, TILE_CHUNKS, 1), tl.float32)
    squares = tl.zeros((1, TILE_CHUNKS, 4), tl.float32)
    for first in range(0, CHUNKS, TILE_CHUNKS):
        chunk = first + tl.arange(0, TILE_CHUNKS)[None, :, None]
        in_row = (chunk < CHUNKS) | (CHUNKS % TILE_CHUNKS == 0)
        live = in_row & ((first_row + row < ROWS) | (ROWS % TILE_ROWS == 0))
        packed = tl.load(words + row * (4 * CHUNKS) + chunk * 4 + word, live, 0, eviction_policy="evict_first")
        if scales is not None:
            # The hint stops a thread from loading its neighbours' scales, and passing them on through shared memory.
            group = tl.max_contiguous((first_row + row) * (COLUMNS // GROUP) + chunk // GROUP_CHUNKS, (1, 1, 1))
            scale = tl.load(scales + group, live, 0.0).to(tl.float32)
            zero = MID_CODE if zeros is None else tl.load(zeros + group, live, 0).to(tl.float32)
        column = chunk // GROUP_CHUNKS * GROUP + chunk % GROUP_CHUNKS * 4 + word
        products = tl.zeros((TILE_ROWS, TILE_CHUNKS, 4), tl.float32)
        total = tl.zeros((1, TILE_CHUNKS, 4), tl.float32)
        for plane in tl.static_range(PLANES):
            values = tl.load(inputs + column + plane * (GROUP // PLANES), in_row, 0.0).to(tl.float32)
            if norm is not None:
                squares += values * values
                values *= tl.load(norm + column + plane * (GROUP // PLANES), in_row, 0.0)
            if scales is None:
                products += packed.to(tl.float32) * values
            else:
                # Only a float's low 24 bits are proportional to it, so the top byte moves down.
                products += _times_code(packed, values, BITS, plane * BITS, plane * BITS // 24 * 8)
                total += values
        partial = tl.sum(products, 2, keep_dims=True)
        if scales is not None:
            partial = scale * (partial * 2.0 ** (149 - 64) - zero * tl.sum(total, 2, keep_dims=True))
        sums += partial
    result = tl.reshape(tl.sum(sums, 1), (1, TILE_ROWS))
    if norm is not None:
        result *= tl.rsqrt(tl.sum(tl.sum(tl.sum(squares, 2), 1), 0) / COLUMNS + epsilon)
    _finish(result, token, True, first_row, bias, outputs, share, alpha, limit, ROWS, CURVE)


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
):
    """Many tokens on the tensor cores. bf16 holds `code - zero` exactly, so scales apply to each group's sums.

    `order` lists the rows of output by expert, and `bounds` says where in it each expert's begin.
    """
    BITS: tl.constexpr = 32 // PLANES
    GROUP_WORDS: tl.constexpr = GROUP // PLANES
    token = tl.program_id(0) * TILE_TOKENS + tl.arange(0, TILE_TOKENS)[:, None]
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
            scales += skipped * (COLUMNS // GROUP)
        if zeros is not None:
            zeros += skipped * (COLUMNS // GROUP)
        if bias is not None:
            bias += skipped
    inputs += token // REPEATS * COLUMNS
    first_row = tl.program_id(1) * TILE_ROWS
    row = tl.arange(0, TILE_ROWS)[:, None]
    live = (first_row + row < ROWS) | (ROWS % TILE_ROWS == 0)
    words += first_row.to(tl.int64) * (COLUMNS // PLANES) + row * (COLUMNS // PLANES)
    sums = tl.zeros((TILE_ROWS, TILE_TOKENS), tl.float32)
    for group in range(COLUMNS // GROUP):
        values = tl.load(inputs + group * GROUP + tl.arange(0, GROUP)[None, :], present, 0.0)
        places = words + group * GROUP_WORDS + tl.arange(0, GROUP_WORDS)[None, :]
        if scales is None:
            sums = tl.dot(tl.load(places, live, 0).to(values.dtype), tl.trans(values), sums)
        else:
            packed = tl.load(places[:, None, :], live[:, :, None], 0)
            place = (first_row + row) * (COLUMNS // GROUP) + group
            zero = MID_CODE if zeros is None else tl.load(zeros + place, live, 0).to(tl.float32)
            codes = (packed >> (tl.arange(0, PLANES) * BITS)[None, :, None]) & ((1 << BITS) - 1)
            # Under the exponent of 2^23, a code is its own float. A conversion would run at a quarter of the rate.
            steps = (tl.reshape(codes, (TILE_ROWS, GROUP)) | 0x4B000000).to(tl.float32, bitcast=True) - (2.0**23 + zero)
            sums += tl.dot(steps.to(values.dtype), tl.trans(values)) * tl.load(scales + place, live, 0.0).to(tl.float32)
    _finish(tl.trans(sums), token, present, first_row, bias, outputs, share, alpha, limit, ROWS, CURVE)


@triton.jit
def rms_norm(inputs, norm, epsilon, outputs, COLUMNS: tl.constexpr, TILE: tl.constexpr):
    start, column = tl.program_id(0) * COLUMNS, tl.arange(0, TILE)
    live = column < COLUMNS
    values = tl.load(inputs + start + column, live, 0.0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values) / COLUMNS + epsilon) * tl.load(norm + column, live, 0.0)
    tl.store(outputs + start + column, values.to(outputs.dtype.element_ty), live)
