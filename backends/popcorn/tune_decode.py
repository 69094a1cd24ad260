"""The searches for the tiles of a decoding step, on the shapes of Llama 3.2 1B and Llama 3 8B."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from tune_search import ELEMENTS, Search, Work, values

from popcorn.backends.popcorn.configs import Tile
from popcorn.backends.popcorn.decode import attention, products, tiles

MOST_LAYERS = 24


def _layers(elements: int, call: Callable[..., Any], *shapes: tuple[int, ...]) -> Work:
    """As in a model, each call reads large tensors of its own, so that none comes from a cache."""
    size = sum(torch.Size(shape).numel() for shape in shapes)
    count = min(MOST_LAYERS, -(-2 * elements // size)) if elements == ELEMENTS else 1
    layers = [[values(*shape) for shape in shapes] for _ in range(count)]
    return lambda: [call(*layer) for layer in layers], 2 * size * count


def _product_work(table: str, rows: int, elements: int) -> list[Work]:
    def work(hidden: int, width: int) -> Work:
        x, kv = values(rows, hidden), (hidden // 4, hidden)
        if table == "GLU":
            return _layers(elements, lambda a, b: products.decode_glu(x, a, b, "swiglu"), *[(width, hidden)] * 2)
        biases = None, None, None
        return _layers(elements, lambda q, k, v: products.decode_qkv(x, q, k, v, *biases), (hidden, hidden), kv, kv)

    return [work(2048, 8192), work(4096, 14336)]


def _attention_work(width: int, elements: int) -> list[Work]:
    def work(batch: int, length: int) -> Work:
        q, k, table = values(batch, 32, width), values(batch, 8, width), values(batch, width)
        starts, shape = torch.zeros(batch, dtype=torch.int64, device=q.device), (batch, 8, length, width)
        rest = starts, starts + length, table, table, None, None, None, None
        return _layers(elements, lambda keys, cached: attention.decode_attn(q, k, k, keys, cached, *rest), shape, shape)

    return [work(1, 640), work(1, 16384), work(32, 640)]


def searches() -> Iterator[Search]:
    def grid(*options: tuple[int, ...]) -> list[Tile]:
        return list(itertools.starmap(Tile, itertools.product(*options)))

    one, few = grid((1024, 2048), (1, 2, 4), (4, 8), (1,)), grid((64, 128, 256), (32, 64), (4,), (4, 6))
    for table, rows in itertools.product(("QKV", "GLU"), tiles.QKV):
        work = functools.partial(_product_work, table, rows)
        yield Search(tiles, table, rows, one if rows == 1 else few, work, calls=MOST_LAYERS)
    shares = grid((32, 64, 128), (1,), (2, 4), (2, 3), (1, 2, 4))
    for width in tiles.ATTENTION:
        yield Search(tiles, "ATTENTION", width, shares, functools.partial(_attention_work, width), calls=MOST_LAYERS)
