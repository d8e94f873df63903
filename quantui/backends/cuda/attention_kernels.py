# mypy: disable-error-code="import-untyped,import-not-found,no-untyped-def"
"""Triton kernels for rotary positions and attention over a static cache.

A pass is described by a table of tiles, each a run of one sequence's tokens. Since the kernels read positions and
caches from that table, one CUDA graph serves any position and any slots. A cache is
[blocks, keys then values, key heads, context, head size].
"""

import triton
import triton.language as tl


@triton.jit
def _read_tile(tiles, like):
    """The cache's address, the first token's position and its row in the pass, and the number of tokens."""
    tile = tiles + 4 * tl.program_id(0)
    cache = tl.multiple_of(tl.load(tile).to(like.dtype), 16)
    return cache, tl.load(tile + 1).to(tl.int32), tl.load(tile + 2).to(tl.int32), tl.load(tile + 3).to(tl.int32)


@triton.jit(do_not_specialize=["block", "context"])
def rotate_and_cache(
    projected,
    tiles,
    rotations,
    head_norms,
    epsilon,
    queries,
    block,
    context,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_HALF: tl.constexpr,
):
    """One head of q, k or v. `rotations` holds each position's cosines then sines; `head_norms`, q's then k's."""
    HALF: tl.constexpr = HEAD_DIM // 2
    cache, position, first_row, count = _read_tile(tiles, queries)
    head, token, channel = tl.program_id(1), tl.arange(0, TILE_TOKENS)[:, None], tl.arange(0, TILE_HALF)[None, :]
    live = (token < count) & (channel < HALF)
    source = projected + ((first_row + token) * (HEADS + 2 * KV_HEADS) + head) * HEAD_DIM + channel
    low, high = tl.load(source, live, 0.0), tl.load(source + HALF, live, 0.0)
    if head < HEADS + KV_HEADS:
        if head_norms is not None:
            norm = head_norms + tl.where(head < HEADS, 0, HEAD_DIM) + channel
            factor = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / HEAD_DIM + epsilon)
            low *= factor * tl.load(norm, channel < HALF, 0.0)
            high *= factor * tl.load(norm + HALF, channel < HALF, 0.0)
        angle = rotations + (position + token).to(tl.int64) * HEAD_DIM + channel
        cosine, sine = tl.load(angle, live, 0.0), tl.load(angle + HALF, live, 0.0)
        low, high = low * cosine - high * sine, high * cosine + low * sine
    if head < HEADS:
        target = queries + ((first_row + token) * HEADS + head) * HEAD_DIM + channel
    else:
        start = (block * 2 * KV_HEADS + head - HEADS).to(tl.int64) * context + position
        target = cache + (start + token) * HEAD_DIM + channel
    tl.store(target, low.to(queries.dtype.element_ty), live)
    tl.store(target + HALF, high.to(queries.dtype.element_ty), live)


@triton.jit(do_not_specialize=["block", "context", "window"])
def attend(
    queries,
    tiles,
    outputs,
    log_totals,
    block,
    context,
    window,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    TILE_QUERIES: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    TILE_DIM: tl.constexpr,
):
    """All of a tile's queries that share one key head, over one split of the keys, with a running softmax.

    `outputs` is [tokens, heads, splits, head size]. With several splits, `log_totals` gets each one's weight.
    """
    SHARING: tl.constexpr = HEADS // KV_HEADS
    cache, position, first_row, count = _read_tile(tiles, queries)
    kv_head, split, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    query, channel = tl.arange(0, TILE_QUERIES), tl.arange(0, TILE_DIM)[None, :]
    token = query // SHARING
    vector = (first_row + token) * HEADS + kv_head * SHARING + query % SHARING
    live = (token < count)[:, None] & (channel < HEAD_DIM)
    asked = tl.load(queries + vector[:, None] * HEAD_DIM + channel, live, 0.0)
    keys = cache + (block * 2 * KV_HEADS + kv_head).to(tl.int64) * context * HEAD_DIM
    values = keys + context.to(tl.int64) * (KV_HEADS * HEAD_DIM)

    earliest = tl.maximum(position - window + 1, 0)
    share = tl.cdiv(position + count - earliest, splits * TILE_KEYS) * TILE_KEYS
    start = earliest + split * share
    end = tl.minimum(start + share, position + count)
    highest = tl.full((TILE_QUERIES,), -1e30, tl.float32)  # Finite, or a query with no key here would give NaN.
    total = tl.zeros((TILE_QUERIES,), tl.float32)
    mixed = tl.zeros((TILE_QUERIES, TILE_DIM), tl.float32)
    for first in range(start, end, TILE_KEYS):
        key = first + tl.arange(0, TILE_KEYS)
        places, cached = key[:, None].to(tl.int64) * HEAD_DIM + channel, (key[:, None] < end) & (channel < HEAD_DIM)
        scores = tl.dot(asked, tl.trans(tl.load(keys + places, cached, 0.0))) * (1.4426950408889634 / HEAD_DIM**0.5)
        age = (position + token)[:, None] - key[None, :]
        scores = tl.where((age >= 0) & (age < window), scores, float("-inf"))
        raised = tl.maximum(highest, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - raised[:, None]), tl.exp2(highest - raised)
        total = total * fade + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(asked.dtype), tl.load(values + places, cached, 0.0), mixed * fade[:, None])
        highest = raised
    total = tl.maximum(total, 1e-30)
    part = vector * splits + split
    tl.store(outputs + part[:, None] * HEAD_DIM + channel, (mixed / total[:, None]).to(outputs.dtype.element_ty), live)
    if log_totals is not None:
        tl.store(log_totals + part, highest + tl.log2(total), token < count)


@triton.jit
def join_splits(parts, log_totals, outputs, HEAD_DIM: tl.constexpr, SPLITS: tl.constexpr, TILE_DIM: tl.constexpr):
    vector, channel = tl.program_id(0), tl.arange(0, TILE_DIM)
    part = vector * SPLITS + tl.arange(0, SPLITS)
    logs = tl.load(log_totals + part)
    weights = tl.exp2(logs - tl.max(logs))
    values = tl.load(parts + part[:, None] * HEAD_DIM + channel[None, :], channel[None, :] < HEAD_DIM, 0.0)
    mixed = tl.sum(values * weights[:, None], 0) / tl.sum(weights)
    tl.store(outputs + vector * HEAD_DIM + channel, mixed.to(outputs.dtype.element_ty), channel < HEAD_DIM)
