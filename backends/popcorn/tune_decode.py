"""Measures the decoding kernels' tiles within CUDA graphs, and prints the best for `decode/tiles.py`, beside torch.

python backends/popcorn/tune_decode.py [SECONDS]
"""

import collections
import contextlib
import functools
import itertools
import multiprocessing
import random
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F

from popcorn.backends.popcorn.configs import Tile
from popcorn.backends.popcorn.decode import attention, products, tiles
from popcorn.checks.pool import usable_cores

# The hidden size, the MLP's and a head's, of Llama 3.2 1B and Llama 3 8B.
MODELS = ((2048, 8192, 64), (4096, 14336, 128))
# Calls take turns among inputs of this many bytes, which no cache holds.
BYTES = 2**28
# Workers inherit it.
_ALONE = multiprocessing.get_context("fork").Lock()
Trial = tuple[str, int, Tile | None]


def trials() -> Iterator[Trial]:
    """Each is a table, its key and a tile. No tile stands for torch."""
    one = [Tile(*each, 1) for each in itertools.product((1024, 2048), (1, 2, 4, 8), (4, 8))] + [Tile(512, 16, 4, 3)]
    few = [Tile(block, rows, 4, stages) for block, rows, stages in itertools.product((64, 128, 256), (32, 64), (4, 6))]
    few += [Tile(block, 16, 2, 5) for block in (128, 256)]
    for table, rows in itertools.product(("QKV", "GLU"), tiles.QKV):
        yield from ((table, rows, tile) for tile in (None, *(one if rows == 1 else few[:: 1 + (rows != 32)])))
    for width, block, warps, stages in itertools.product((64, 128), (32, 64, 128), (2, 4), (2, 3)):
        yield "ATTENTION", width, Tile(block, 1, warps, stages)


def _random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def _microseconds(call: Callable[..., Any], *shapes: tuple[int, ...]) -> float:
    """Of a call on large tensors of these shapes."""
    copies = max(2, min(24, BYTES // sum(2 * torch.Size(shape).numel() for shape in shapes)))
    call(*(_random(*shape) for shape in shapes))
    with _ALONE:
        inputs, graph = [[_random(*shape) for shape in shapes] for _ in range(copies)], torch.cuda.CUDAGraph()
        with torch.cuda.stream(_stream()):
            torch.cuda.synchronize()
            call(*inputs[0])
            graph.capture_begin()
            for each in inputs * -(-12 // copies):
                call(*each)
            graph.capture_end()
        torch.cuda.synchronize()
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(8)]
        for mark in marks:
            graph.replay()
            mark.record()
        torch.cuda.synchronize()
    fastest: float = min(start.elapsed_time(end) for start, end in itertools.pairwise(marks))
    return fastest * 1e3 / (copies * -(-12 // copies))


@functools.cache
def _stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def _products(table: str, rows: int, tile: Tile | None, hidden: int, width: int) -> float:
    x, own = _random(rows, hidden), getattr(tiles, table)
    own[rows] = tile or own[rows]
    if table == "QKV":
        shapes = (hidden, hidden), (hidden // 4, hidden), (hidden // 4, hidden)
        if tile:
            return _microseconds(lambda q, k, v: products.decode_qkv(x, q, k, v, None, None, None), *shapes)
        return _microseconds(lambda *weights: [F.linear(x, each) for each in weights], *shapes)
    if tile:
        return _microseconds(lambda a, b: products.decode_glu(x, a, b, "swiglu"), (width, hidden), (width, hidden))
    return _microseconds(lambda a, b: F.linear(x, a) * F.linear(x, b), (width, hidden), (width, hidden))


def _attention(width: int, tile: Tile, batch: int, length: int) -> float:
    tiles.ATTENTION[width] = tile
    q, k, table = _random(batch, 32, width), _random(batch, 8, width), _random(batch, width)
    starts, shape = torch.zeros(batch, dtype=torch.int64, device="cuda"), (batch, 8, length + 128, width)
    rest = starts, starts + length, table, table, None, None, None, None
    return _microseconds(lambda keys, values: attention.decode_attn(q, k, k, keys, values, *rest), shape, shape)


def measure(trial: Trial) -> list[tuple[str, float, Any]]:
    table, key, tile = trial
    try:
        if table != "ATTENTION":
            models = MODELS if key in (1, 32) else MODELS[:1]
            return [(f"{table}[{key}] at {m[0]}", _products(table, key, tile, *m[:2]), tile) for m in models]
        assert tile is not None
        cases = itertools.product(((1, 640), (1, 16384), (32, 640)), (tile._replace(per_sm=n) for n in (1, 2, 4)))
        return [(f"{table}[{key}] at {size}", _attention(key, each, *size), each) for size, each in cases]
    except Exception as error:
        return [(f"{table}[{key}] raised", 0.0, f"{tile}: {error!r:.300}")]


def main(seconds: str = "120") -> None:
    deadline, found, todo = time.monotonic() + float(seconds), collections.defaultdict(list), list(trials())
    # If time runs out, every table has had some.
    random.Random(0).shuffle(todo)
    todo.sort(key=lambda trial: (trial[2] is not None, trial[1] not in (1, 32) and trial[:2] != ("ATTENTION", 64)))
    with multiprocessing.get_context("fork").Pool(max(1, usable_cores() // 2)) as pool:
        results = pool.imap_unordered(measure, todo)
        with contextlib.suppress(multiprocessing.TimeoutError):
            for _ in todo:
                for name, *result in results.next(max(0.0, deadline - time.monotonic())):
                    found[name].append(result)
    for name, timed in sorted(found.items()):
        timed.sort(key=lambda each: each[0])
        shown = [each for place, each in enumerate(timed) if place < 4 or each[1] is None]
        words = (f"{us:.1f} us {tuple(tile) if type(tile) is Tile else tile or 'torch'}" for us, tile in shown)
        print(f"{name}, of {len(timed)}: {'; '.join(words)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
