"""Measures launch configurations for the first-party kernels on this GPU, and prints the best of each.

python backends/popcorn/tune.py [TABLE[:KEY] | PACKAGE ...]
"""

import multiprocessing
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
import triton
import tune_decode
import tune_dense
import tune_mixers
from torch import Tensor
from torch.utils._pytree import tree_leaves
from tune_search import ELEMENTS, Search, values

SEARCHES = [
    search
    for search in (*tune_dense.searches(), *tune_mixers.searches(), *tune_decode.searches())
    if not sys.argv[1:]
    or {search.table, f"{search.table}:{search.key}", search.module.__name__.split(".")[3]}.intersection(sys.argv)
]
# Far above rounding. The compiler gets some tiles wrong, and those must not win.
MOST_DIFFERENCE = 0.02


@torch.no_grad()
def _fits(job: tuple[int, Any]) -> bool:
    """Also fills Triton's cache on disk, which the timing process then reads."""
    search = SEARCHES[job[0]]
    with search.trying(job[1]):
        try:
            for call, _ in search.workloads(2**18):
                call()
        except triton.OutOfResources:
            return False
    return True


def _milliseconds(call: Callable[[], Any], calls: int = 1, repeats: int = 6) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    call()
    # The GPU spins while the calls are queued, so that the host's pace does not count.
    torch.cuda._sleep(repeats * calls * 400_000)
    start.record()
    for _ in range(repeats):
        call()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end) / repeats)


def _results(call: Callable[[], Any]) -> list[Tensor]:
    return [each for each in tree_leaves(call()) if isinstance(each, Tensor)]


def _agree(found: list[Tensor], expected: list[Tensor]) -> bool:
    return all((a - b).norm() <= MOST_DIFFERENCE * b.norm() for a, b in zip(found, expected, strict=True))


def _ranked(search: Search, tiles: list[Any], rate: float) -> list[tuple[list[float], Any]]:
    workloads, results = search.workloads(ELEMENTS), []
    expected = [_results(call) for call, _ in workloads]
    for tile in tiles:
        with search.trying(tile):
            if all(_agree(_results(call), usual) for (call, _), usual in zip(workloads, expected, strict=True)):
                results.append(([_milliseconds(call, search.calls) * rate / moved for call, moved in workloads], tile))
            else:
                print(f"{search.table}: {tile} changes the results")
    return sorted(results, key=lambda result: sum(result[0]))


@torch.no_grad()
def main() -> None:
    tiles = [(at, tile) for at, search in enumerate(SEARCHES) for tile in search.tiles]
    jobs = [(at, tile) for at, tile in tiles if getattr(tile, "per_sm", 1) == 1]
    with multiprocessing.get_context("fork").Pool(min(16, os.cpu_count() or 1)) as pool:
        too_large = {job for job, fits in zip(jobs, pool.map(_fits, jobs, chunksize=1), strict=True) if not fits}
    source = values(2**29)
    target = torch.empty_like(source)
    rate = 2 * source.nbytes / _milliseconds(lambda: target.copy_(source))
    print(f"{torch.cuda.get_device_name()}: copies at {rate / 1e9:.2f} TB/s. Figures are times over that floor.")
    for at, search in enumerate(SEARCHES):
        ranked = _ranked(search, [tile for tile in search.tiles if (at, tile) not in too_large], rate)
        print(search.table, search.key or "", search.part, flush=True)
        for ratios, tile in ranked[:6]:
            print(f"    {tile}", *(f"{ratio:.3f}" for ratio in ratios))
        if ranked:
            search.apply(ranked[0][1])


if __name__ == "__main__":
    main()
