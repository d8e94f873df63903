# mypy: disable-error-code="import-untyped,import-not-found,no-untyped-def"
"""Triton kernels for rotary positions and attention over a static cache.

`batch` describes the table of tiles. A block's cache is its keys, [key heads, context, key size], and then its values
likewise, unless each is the start of its key.
"""

import triton
import triton.language as tl

_FIELDS, _PLACES, _LAST_SEEN = map(tl.constexpr, (9, 5, 8))  # Of a tile.


@triton.jit
def read_tile(tiles, like, MEMORY: tl.constexpr):
    """The address of the cache (0) or the state (1), the first token's position and row, and the number of tokens."""
    tile = tiles + _FIELDS * tl.program_id(0)
    memory = tl.multiple_of(tl.load(tile + 3 + MEMORY).to(like.dtype), 16)
    return memory, tl.load(tile).to(tl.int32), tl.load(tile + 1).to(tl.int32), tl.load(tile + 2).to(tl.int32)


@triton.jit
def _move_head(
    source,
    gains,
    epsilon,
    rotations,
    axes,
    position,
    target,
    live,
    DIM: tl.constexpr,
    TURNED: tl.constexpr,
    NEIGHBOURS: tl.constexpr,
    TILE_DIM: tl.constexpr,
):
    """Norms and turns one head of some tokens. `rotations` holds each position's cosines, then its sines.

    With `axes`, `position` is the address of each token's places.
    """
    channel = tl.arange(0, TILE_DIM)[None, :]
    live = live & (channel < DIM)
    own = tl.load(source + channel, live, 0.0).to(tl.float32)
    if gains is not None:
        factor = tl.rsqrt(tl.sum(own * own, 1, keep_dims=True) / DIM + epsilon)
        own *= factor * tl.load(gains + channel, channel < DIM, 0.0)
    if rotations is not None:
        HALF: tl.constexpr = TURNED // 2
        if NEIGHBOURS:
            pair, second, partner = channel // 2, channel % 2 == 1, channel ^ 1
        else:
            pair, second, partner = channel % HALF, channel >= HALF, (channel + HALF) % TURNED
        turned = live & (channel < TURNED)
        place = position if axes is None else tl.load(position + tl.load(axes + pair, channel < TURNED, 0), turned, 0)
        angle = rotations + place * TURNED + pair
        other = tl.load(source + partner, turned, 0.0).to(tl.float32)
        if gains is not None:
            other *= factor * tl.load(gains + partner, channel < TURNED, 0.0)
        own = own * tl.load(angle, turned, 1.0) + tl.where(second, other, -other) * tl.load(angle + HALF, turned, 0.0)
    tl.store(target + channel, own.to(target.dtype.element_ty), live)


@triton.jit(do_not_specialize=["start", "context"])
def rotate_and_cache(
    q,
    q_stride,
    q_gains,
    q_epsilon,
    k,
    k_stride,
    k_gains,
    k_epsilon,
    v,
    v_stride,
    v_gains,
    v_epsilon,
    tiles,
    each_token,
    rotations,
    axes,
    queries,
    start,
    context,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    TURNED: tl.constexpr,
    NEIGHBOURS: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_DIM: tl.constexpr,
):
    """One head: of q into `queries`, or of k or v into the cache. The grid leaves out those that are None."""
    cache, position, first_row, count = read_tile(tiles, queries, 0)
    head, token = tl.program_id(1), tl.arange(0, TILE_TOKENS)[:, None]
    row, place, live = (first_row + token).to(tl.int64), (position + token).to(tl.int64), token < count
    keys = cache + start.to(tl.int64) * context * 16
    at = place if axes is None else each_token + row * _FIELDS + _PLACES
    if head < HEADS:
        source, target = q + row * q_stride + head * KEY_DIM, queries + (row * HEADS + head) * KEY_DIM
        _move_head(source, q_gains, q_epsilon, rotations, axes, at, target, live, KEY_DIM, TURNED, NEIGHBOURS, TILE_DIM)
    elif head < HEADS + KV_HEADS:
        if k is not None:
            key_head = (head - HEADS).to(tl.int64)
            key, kept = k + row * k_stride + key_head * KEY_DIM, keys + (key_head * context + place) * KEY_DIM
            _move_head(key, k_gains, k_epsilon, rotations, axes, at, kept, live, KEY_DIM, TURNED, NEIGHBOURS, TILE_DIM)
    elif v is not None:
        value_head = (head - HEADS - KV_HEADS).to(tl.int64)
        value = v + row * v_stride + value_head * VALUE_DIM
        held = keys + context.to(tl.int64) * (KV_HEADS * KEY_DIM) + (value_head * context + place) * VALUE_DIM
        _move_head(value, v_gains, v_epsilon, None, None, at, held, live, VALUE_DIM, 0, False, TILE_DIM)


@triton.jit(do_not_specialize=["start", "context", "window"])
def attend(
    queries,
    tiles,
    each_token,
    sinks,
    outputs,
    log_totals,
    scale,
    start,
    context,
    window,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    HAS_VALUES: tl.constexpr,
    SHARING: tl.constexpr,
    TILE_QUERIES: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    TILE_DIM: tl.constexpr,
    TILE_REST: tl.constexpr,
):
    """A tile's queries of `SHARING` heads with one key head, over one split of the keys, with a running softmax.

    `outputs` is [tokens, heads, splits, value size]. With several splits, `log_totals` gets each one's weight. A key's
    channels past a value's size are scored apart, since a tile's sides are powers of two. Given
    `each_token`'s tile, a query also sees ahead.
    """
    LOG2_E: tl.constexpr = 1.4426950408889634
    cache, position, first_row, count = read_tile(tiles, queries, 0)
    first_head, split, splits = tl.program_id(1) * SHARING, tl.program_id(2), tl.num_programs(2)
    query, channel = tl.arange(0, TILE_QUERIES), tl.arange(0, TILE_DIM)[None, :]
    token, head, kv_head = query // SHARING, first_head + query % SHARING, first_head // (HEADS // KV_HEADS)
    vector = (first_row + token).to(tl.int64) * HEADS + head
    live = (token < count)[:, None] & (channel < VALUE_DIM)
    asked = tl.load(queries + vector[:, None] * KEY_DIM + channel, live, 0.0)
    rest = VALUE_DIM + tl.arange(0, TILE_REST)[None, :]
    if KEY_DIM > VALUE_DIM:
        asked_rest = tl.load(
            queries + vector[:, None] * KEY_DIM + rest, (token < count)[:, None] & (rest < KEY_DIM), 0.0
        )
    cache += start.to(tl.int64) * context * 16
    keys = cache + kv_head.to(tl.int64) * context * KEY_DIM
    values = cache + context.to(tl.int64) * (KV_HEADS * KEY_DIM) + kv_head.to(tl.int64) * context * VALUE_DIM

    earliest = tl.maximum(position - window + 1, 0)
    last_seen, seen = position + token, position + count
    if each_token is not None:
        last_seen = tl.load(each_token + (first_row + token) * _FIELDS + _LAST_SEEN, token < count, 0).to(tl.int32)
        seen = tl.max(last_seen) + 1
    share = tl.cdiv(seen - earliest, splits * TILE_KEYS) * TILE_KEYS
    begin = earliest + split * share
    end = tl.minimum(begin + share, seen)
    highest = tl.full((TILE_QUERIES,), -1e30, tl.float32)  # Finite, or a query with no key here would give NaN.
    total = tl.zeros((TILE_QUERIES,), tl.float32)
    if sinks is not None:  # The first split takes each as a key with no value.
        highest = tl.where(split == 0, tl.load(sinks + head) * LOG2_E, highest)
        total = tl.where(split == 0, total + 1, total)
    mixed = tl.zeros((TILE_QUERIES, TILE_DIM), tl.float32)
    for first in range(begin, end, TILE_KEYS):
        key = first + tl.arange(0, TILE_KEYS)
        place, cached = key[:, None].to(tl.int64), key[:, None] < end
        vectors = tl.load(keys + place * KEY_DIM + channel, cached & (channel < VALUE_DIM), 0.0)
        scores = tl.dot(asked, tl.trans(vectors))
        if KEY_DIM > VALUE_DIM:
            others = tl.load(keys + place * KEY_DIM + rest, cached & (rest < KEY_DIM), 0.0)
            scores = tl.dot(asked_rest, tl.trans(others), scores)
        age = (position + token)[:, None] - key[None, :]
        scores = tl.where(
            (key[None, :] <= last_seen[:, None]) & (age < window), scores * (scale * LOG2_E), float("-inf")
        )
        raised = tl.maximum(highest, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - raised[:, None]), tl.exp2(highest - raised)
        total = total * fade + tl.sum(weights, 1)
        if HAS_VALUES:
            vectors = tl.load(values + place * VALUE_DIM + channel, cached & (channel < VALUE_DIM), 0.0)
        mixed = tl.dot(weights.to(asked.dtype), vectors, mixed * fade[:, None])
        highest = raised
    total = tl.maximum(total, 1e-30)
    part = vector * splits + split
    tl.store(outputs + part[:, None] * VALUE_DIM + channel, (mixed / total[:, None]).to(outputs.dtype.element_ty), live)
    if log_totals is not None:
        tl.store(log_totals + part, highest + tl.log2(total), token < count)


@triton.jit
def join_splits(
    parts,
    log_totals,
    outputs,
    HEAD_DIM: tl.constexpr,
    SPLITS: tl.constexpr,
    TILE_DIM: tl.constexpr,
):
    vector, channel = tl.program_id(0), tl.arange(0, TILE_DIM)
    part = vector * SPLITS + tl.arange(0, SPLITS)
    logs = tl.load(log_totals + part)
    weights = tl.exp2(logs - tl.max(logs))
    values = tl.load(parts + part[:, None] * HEAD_DIM + channel[None, :], channel[None, :] < HEAD_DIM, 0.0)
    mixed = tl.sum(values * weights[:, None], 0) / tl.sum(weights)
    tl.store(outputs + vector * HEAD_DIM + channel, mixed.to(outputs.dtype.element_ty), channel < HEAD_DIM)
