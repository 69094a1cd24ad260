"""One token against a preallocated cache. A program takes a share of one kv head's keys, for all its query heads.

The shares are cut on the device, from the span that is in use, so neither the grid nor the work follows the capacity.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from popcorn.backends.popcorn import configs
from popcorn.backends.popcorn.decode import tiles
from popcorn.backends.popcorn.flash import _in_float32
from popcorn.backends.popcorn.flash_kernels import _dot
from popcorn.backends.popcorn.language import LOG2_E, LOWEST, narrowed, read, steps, tanh, write
from popcorn.backends.popcorn.launch import Kernel
from popcorn.backends.popcorn.rows import covering_block


@triton.jit
def _rotated(
    heads: tl.tensor, inside: tl.tensor, columns: tl.tensor, cos: tl.tensor, sin: tl.tensor, DIM: tl.constexpr
) -> tl.tensor:
    partners = read(heads + (columns + DIM // 2) % DIM, inside)
    return read(heads + columns, inside) * cos + tl.where(columns < DIM // 2, -partners, partners) * sin


@triton.jit
def _logits(products: tl.tensor, inner: tl.float32, outer: tl.float32, CAPPED: tl.constexpr) -> tl.tensor:
    """In base 2."""
    if CAPPED:
        products = tanh(products * inner)
    return products * outer


@Kernel
def attend_to_share(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    k_cache_ptr: tl.tensor,
    v_cache_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    key_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    capacity: tl.int64,
    behind: tl.int64,
    splits: tl.int64,
    inner: tl.float32,
    outer: tl.float32,
    CAPPED: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    QUERIES: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    KEYS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    shares = splits.to(tl.int32)
    head, share = (tl.program_id(0) // shares).to(tl.int64), tl.program_id(0) % shares
    sequence = head // KV_HEADS
    end = tl.load(ends_ptr + sequence)
    start = tl.minimum(tl.maximum(tl.maximum(tl.load(starts_ptr + sequence), end - behind), 0), capacity)
    count = (tl.minimum(tl.maximum(end, start), capacity) - start).to(tl.int32)
    each = tl.cdiv(tl.cdiv(count, shares), KEYS) * KEYS
    first = share * each
    last = tl.minimum(first + each, count)

    queries, columns = tl.arange(0, QUERIES), tl.arange(0, WIDTH)[None, :]
    wide, real = columns < DIM, queries < GROUP
    cos, sin = read(cos_ptr + sequence * DIM + columns, wide), read(sin_ptr + sequence * DIM + columns, wide)
    rows = head * GROUP + queries
    exact = _rotated(q_ptr + rows[:, None] * DIM, real[:, None] & wide, columns, cos, sin, DIM)
    # Tensor cores take 16 bits, and large logits would show that rounding, so its remainder has a product too.
    q = narrowed(exact, q_ptr)
    remainder = narrowed(exact - q.to(tl.float32), q_ptr)
    key = narrowed(_rotated(k_ptr + head * DIM, wide, columns, cos, sin, DIM), key_ptr)
    tl.store(key_ptr + head * DIM + columns, key, wide & (share == 0))

    # The first share starts from the new token.
    own = _logits(tl.sum(exact * key.to(tl.float32), 1), inner, outer, CAPPED)
    top = tl.where(share == 0, own, LOWEST)
    mass = tl.zeros((QUERIES,), tl.float32) + tl.where(share == 0, 1.0, 0.0)
    total = tl.zeros((QUERIES, WIDTH), tl.float32) + read(v_ptr + head * DIM + columns, wide & (share == 0))

    keys = tl.arange(0, KEYS)
    tile = keys[:, None] * DIM + columns
    for at in steps(first, last, KEYS, num_stages=STAGES):
        origin, seen = (head * capacity + start + at) * DIM, at + keys < last
        k = tl.load(k_cache_ptr + origin + tile, seen[:, None] & wide, 0.0)
        v = tl.load(v_cache_ptr + origin + tile, seen[:, None] & wide, 0.0)
        products = _dot(remainder, tl.trans(k), tl.zeros((QUERIES, KEYS), tl.float32))
        logits = _logits(_dot(q, tl.trans(k), products), inner, outer, CAPPED)
        logits = tl.where(seen[None, :], logits, -float("inf"))
        higher = tl.maximum(top, tl.max(logits, 1))
        weights, kept = tl.exp2(logits - higher[:, None]), tl.exp2(top - higher)
        total = _dot(narrowed(weights, v_cache_ptr), v, total * kept[:, None])
        top, mass = higher, mass * kept + tl.sum(weights, 1)

    places = rows * shares + share
    tl.store(sums_ptr + places[:, None] * DIM + columns, total, real[:, None] & wide)
    tl.store(stats_ptr + 2 * places, top, real)
    tl.store(stats_ptr + 2 * places + 1, mass, real)


@Kernel
def join_shares(
    sums_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    out_ptr: tl.tensor,
    splits: tl.int64,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    SHARES: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    shares, columns = tl.arange(0, SHARES), tl.arange(0, WIDTH)
    places, real = row * splits + shares, shares < splits
    tops, masses = tl.load(stats_ptr + 2 * places, real, LOWEST), read(stats_ptr + 2 * places + 1, real)
    sums = read(sums_ptr + places[:, None] * DIM + columns[None, :], real[:, None] & (columns[None, :] < DIM))
    top, sunk = tl.max(tops, 0), 0.0
    if sinks_ptr is not None:
        sink = tl.load(sinks_ptr + row % HEADS).to(tl.float32) * LOG2_E
        top = tl.maximum(top, sink)
        sunk = tl.exp2(sink - top)
    weights = tl.exp2(tops - top)
    result = tl.sum(sums * weights[:, None], 0) / (tl.sum(masses * weights, 0) + sunk)
    write(out_ptr + row * DIM + columns, result, columns < DIM)


def decode_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    starts: Tensor,
    ends: Tensor,
    cos: Tensor,
    sin: Tensor,
    softmax_scale: float | None,
    window_size: int | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> tuple[Tensor, Tensor]:
    (batch, q_heads, width), (_, kv_heads, capacity, _) = q.shape, k_cache.shape
    tile, group, block = configs.tile_for(tiles.ATTENTION, width), q_heads // kv_heads, covering_block(width)
    wanted = configs.capacity(q.get_device())[0] * tile.per_sm // max(1, batch * kv_heads)
    behind = 2**62 if window_size is None else int(window_size) - 1
    splits = max(1, min(wanted, tiles.MOST_SPLITS, -(-min(capacity, behind) // tile.block)))
    out, key = q.new_empty(q.shape), k.new_empty(k.shape)
    sums, stats = (q.new_empty((batch, q_heads, splits, each), dtype=torch.float32) for each in (width, 2))
    scale = width**-0.5 if softmax_scale is None else float(softmax_scale)
    inputs = (each.contiguous() for each in (q, k, v, k_cache, v_cache, starts, ends, cos, sin))
    attend_to_share.launch(
        batch * kv_heads * splits, tile.warps, *inputs, key, sums, stats, capacity, behind, splits,
        _in_float32(scale / (softcap or 1)), _in_float32((softcap or scale) * math.log2(math.e)), softcap is not None,
        kv_heads, group, covering_block(group), width, block, tile.block, tile.stages,
    )  # fmt: skip
    sinks, warps = None if sinks is None else sinks.contiguous(), max(1, block // 64)
    join_shares.launch(
        batch * q_heads, warps, sums, stats, sinks, out, splits, q_heads, width, block, tiles.MOST_SPLITS
    )
    return out, key
