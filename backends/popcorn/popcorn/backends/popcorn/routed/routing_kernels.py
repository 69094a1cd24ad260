"""Kernels that sort the router's choices by expert, and move values between tokens and those sorted rows."""

import triton.language as tl

from popcorn.backends.popcorn.language import read, steps, write
from popcorn.backends.popcorn.launch import Kernel


@Kernel
def sort(
    choices_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    row_shares_ptr: tl.tensor,
    places_ptr: tl.tensor,
    edges_ptr: tl.tensor,
    table_ptr: tl.tensor,
    count: tl.int64,
    top_k: tl.int64,
    experts: tl.int64,
    tiles: tl.int64,
    height: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    """A program for each expert counts the choices of earlier ones, then numbers its own in their order."""
    expert, lane = tl.program_id(0), tl.arange(0, BLOCK)
    earlier = tl.zeros((BLOCK,), tl.int32)
    for at in steps(0, count, BLOCK):
        choice = tl.load(choices_ptr + at + lane, at + lane < count, experts)
        earlier += ((choice >= 0) & (choice < expert)).to(tl.int32)
    start = tl.sum(earlier)
    end = start
    for at in steps(0, count, BLOCK):
        slot = (at + lane).to(tl.int32)
        choice = tl.load(choices_ptr + slot, slot < count, experts)
        own = choice == expert
        row = end + tl.cumsum(own.to(tl.int32), 0) - 1
        end += tl.sum(own.to(tl.int32))
        tl.store(tokens_ptr + row, slot // tl.cast(top_k, tl.int32), own)
        tl.store(row_shares_ptr + row, tl.load(shares_ptr + slot, own), own)
        tl.store(places_ptr + slot, row, own)
        if expert == 0:
            tl.store(places_ptr + slot, -1, (slot < count) & ((choice < 0) | (choice >= experts)))
    tl.store(edges_ptr + expert + 1, end)
    if expert == 0:
        tl.store(edges_ptr, 0)
    # Each earlier expert that has rows may have left a tile partly filled. A spare entry starts past its end.
    first = start // height + tl.minimum(expert, start)
    last = tl.where(expert == experts - 1, tiles, end // height + tl.minimum(expert + 1, end))
    for at in steps(first, last, 128):
        tile = at + tl.arange(0, 128)
        tl.store(table_ptr + 3 * tile, expert, tile < last)
        tl.store(table_ptr + 3 * tile + 1, tl.minimum(start + (tile - first) * height, end), tile < last)
        tl.store(table_ptr + 3 * tile + 2, end, tile < last)


@Kernel
def spread(
    values_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    edges_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    experts: tl.int64,
    width: int,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    across = (width + WIDTH - 1) // WIDTH
    row = (tl.program_id(0) // across).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    column = tl.program_id(0) % across * WIDTH + tl.arange(0, WIDTH)[None, :]
    own = row < tl.load(edges_ptr + experts)
    token, mask = tl.load(tokens_ptr + row, own, 0).to(tl.int64), own & (column < width)
    tl.store(rows_ptr + row * width + column, tl.load(values_ptr + token * width + column, mask), mask)


@Kernel
def combine(
    rows_ptr: tl.tensor,
    places_ptr: tl.tensor,
    choices_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    result_ptr: tl.tensor,
    top_k: tl.int64,
    width: int,
    WIDTH: tl.constexpr,
) -> None:
    """Each token sums its own rows, in the order of its choices, and their shares of their experts' biases."""
    across = (width + WIDTH - 1) // WIDTH
    token = (tl.program_id(0) // across).to(tl.int64)
    column = tl.program_id(0) % across * WIDTH + tl.arange(0, WIDTH)
    total = tl.zeros((WIDTH,), tl.float32)
    for slot in steps(token * top_k, (token + 1) * top_k):
        row = tl.load(places_ptr + slot).to(tl.int64)
        mask = (row >= 0) & (column < width)
        total += read(rows_ptr + row * width + column, mask)
        if bias_ptr is not None:
            bias = read(bias_ptr + tl.load(choices_ptr + slot).to(tl.int64) * width + column, mask)
            total += bias * tl.load(shares_ptr + slot, row >= 0, 0.0)
    write(result_ptr + token * width + column, total, column < width)


@Kernel
def share_gradient(
    partial_ptr: tl.tensor,
    places_ptr: tl.tensor,
    choices_ptr: tl.tensor,
    upstream_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    result_ptr: tl.tensor,
    count: tl.int64,
    top_k: tl.int64,
    parts: tl.int64,
    width: int,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Adds up what each tile of a row's hidden features found, and what the bias brings."""
    slot = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    row = tl.load(places_ptr + slot, slot < count, -1).to(tl.int64)
    lane = tl.arange(0, WIDTH)[None, :]
    total = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for at in steps(0, parts, WIDTH):
        total += read(partial_ptr + row * parts + at + lane, (row >= 0) & (at + lane < parts))
    if bias_ptr is not None:
        bias = bias_ptr + tl.load(choices_ptr + slot, row >= 0, 0).to(tl.int64) * width + lane
        upstream = upstream_ptr + slot // top_k * width + lane
        for at in steps(0, width, WIDTH):
            mask = (row >= 0) & (at + lane < width)
            total += read(bias + at, mask) * read(upstream + at, mask)
    tl.store(result_ptr + slot, tl.sum(total, 1)[:, None], slot < count)


@Kernel
def bias_gradient(
    upstream_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    edges_ptr: tl.tensor,
    result_ptr: tl.tensor,
    width: int,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Each expert's sum of its rows, or with `tokens` of its shares of its tokens."""
    across = (width + WIDTH - 1) // WIDTH
    expert = (tl.program_id(0) // across).to(tl.int64)
    column = tl.program_id(0) % across * WIDTH + tl.arange(0, WIDTH)[None, :]
    end = tl.load(edges_ptr + expert + 1)
    total = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for at in steps(tl.load(edges_ptr + expert), end, HEIGHT):
        row = at + tl.arange(0, HEIGHT)[:, None]
        source = row if tokens_ptr is None else tl.load(tokens_ptr + row, row < end, 0)
        values = read(upstream_ptr + source.to(tl.int64) * width + column, (row < end) & (column < width))
        total += values if tokens_ptr is None else values * tl.load(shares_ptr + row, row < end, 0.0)
    write(result_ptr + expert * width + column, tl.sum(total, 0)[None, :], column < width)
