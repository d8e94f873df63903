# mypy: disable-error-code="import-untyped,import-not-found,no-untyped-def"
"""Triton kernels for a linear layer, with the norm before it and the gate or residual sum after it.

A row of codes is a run of int32 words. Each group's columns are cut into `PLANES` equal runs, and word w of the
group holds column w of every run, lowest bits first. So one mask takes adjacent columns out of adjacent words.
Float weights are the case of one plane and no scales.
"""

import triton
import triton.language as tl


@triton.jit
def _finish(sums, token, live, first_row, bias, outputs, ROWS: tl.constexpr, GATED: tl.constexpr, ADD: tl.constexpr):
    """Stores `sums`, [tokens, rows]. A gated matrix alternates its gate and up rows."""
    TILE: tl.constexpr = sums.shape[1]
    WIDTH: tl.constexpr = ROWS // 2 if GATED else ROWS
    row = first_row + tl.arange(0, TILE)[None, :]
    if bias is not None:
        sums += tl.load(bias + row, row < ROWS, 0.0)
    if GATED:
        gate, up = tl.split(tl.reshape(sums, (sums.shape[0], TILE // 2, 2)))
        sums = gate * tl.sigmoid(gate) * up
        row = first_row // 2 + tl.arange(0, TILE // 2)[None, :]
    places, live = outputs + token * WIDTH + row, live & (row < WIDTH)
    if ADD:
        sums += tl.load(places, live, 0.0)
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
    words,
    scales,
    zeros,
    bias,
    outputs,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PLANES: tl.constexpr,
    GROUP: tl.constexpr,
    MID_CODE: tl.constexpr,
    GATED: tl.constexpr,
    ADD: tl.constexpr,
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
    inputs += token * COLUMNS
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
    _finish(result, token, True, first_row, bias, outputs, ROWS, GATED, ADD)


@triton.jit(do_not_specialize=["tokens"])
def matrix_product(
    inputs,
    tokens,
    words,
    scales,
    zeros,
    bias,
    outputs,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PLANES: tl.constexpr,
    GROUP: tl.constexpr,
    MID_CODE: tl.constexpr,
    GATED: tl.constexpr,
    ADD: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
):
    """Many tokens on the tensor cores. bf16 holds `code - zero` exactly, so scales apply to each group's sums."""
    BITS: tl.constexpr = 32 // PLANES
    GROUP_WORDS: tl.constexpr = GROUP // PLANES
    token = tl.program_id(0) * TILE_TOKENS + tl.arange(0, TILE_TOKENS)[:, None]
    first_row = tl.program_id(1) * TILE_ROWS
    row = tl.arange(0, TILE_ROWS)[:, None]
    live = (first_row + row < ROWS) | (ROWS % TILE_ROWS == 0)
    words += first_row.to(tl.int64) * (COLUMNS // PLANES) + row * (COLUMNS // PLANES)
    sums = tl.zeros((TILE_ROWS, TILE_TOKENS), tl.float32)
    for group in range(COLUMNS // GROUP):
        values = tl.load(inputs + token * COLUMNS + group * GROUP + tl.arange(0, GROUP)[None, :], token < tokens, 0.0)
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
    _finish(tl.trans(sums), token, token < tokens, first_row, bias, outputs, ROWS, GATED, ADD)


@triton.jit
def rms_norm(inputs, norm, epsilon, outputs, COLUMNS: tl.constexpr, TILE: tl.constexpr):
    start, column = tl.program_id(0) * COLUMNS, tl.arange(0, TILE)
    live = column < COLUMNS
    values = tl.load(inputs + start + column, live, 0.0)
    values *= tl.rsqrt(tl.sum(values * values) / COLUMNS + epsilon) * tl.load(norm + column, live, 0.0)
    tl.store(outputs + start + column, values.to(outputs.dtype.element_ty), live)
