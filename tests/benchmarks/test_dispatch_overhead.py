"""What dispatch itself costs. Each figure is printed beside its target, and a miss fails: `nox -s benchmarks`."""

import itertools
import os
import shutil
import statistics
import subprocess
import sys
import timeit
import tracemalloc
from contextvars import ContextVar
from dataclasses import replace

import pytest
import torch

from popcorn.call.router import MOST_DECISIONS
from popcorn.evidence.store import Store, shipped_store
from popcorn.kernels import rms_norm

pytestmark = pytest.mark.filterwarnings("ignore::popcorn.UnvalidatedWarning")
x, weight = torch.randn(8, 4096), torch.randn(4096)


def microseconds(*calls):
    """The fastest of interleaved rounds, which is the least disturbed."""
    rounds = [[timeit.timeit(call, number=5000) / 5000 * 1e6 for call in calls] for _ in range(30)]
    return [min(column) for column in zip(*rounds, strict=True)]


def nothing(x, weight, bias, eps):
    return x


@pytest.fixture
def free_choice(monkeypatch):
    """Real evidence and a real choice, with the kernel then swapped for one that costs nothing."""
    rms_norm.benchmark(x, weight, backend="torch")
    monkeypatch.setattr(rms_norm.definition.named("torch"), "_function", nothing)
    assert rms_norm(x, weight) is x
    yield
    rms_norm._router.forget()


def by_hand():
    scope, table = ContextVar("scope", default=None), {}
    grad, autocast = torch.is_grad_enabled, torch.is_autocast_enabled

    def call(x, weight, bias=None, eps=1e-6):
        key = (
            x.shape, x.dtype, x.device, x.requires_grad, x.is_contiguous(),
            weight.shape, weight.dtype, weight.device, weight.requires_grad, weight.is_contiguous(),
            bias is None, grad(), autocast(), scope.get(),
        )  # fmt: skip
        return (table.get(key) or table.setdefault(key, nothing))(x, weight, bias, eps)

    return call


def overheads():
    bare = by_hand()
    calls = (lambda: rms_norm(x, weight), lambda: bare(x, weight), lambda: nothing(x, weight, None, 1e-6))
    ours, theirs, direct = microseconds(*calls)
    return ours - direct, theirs - direct


def test_warm_dispatch(benchmark, target, free_choice):
    assert benchmark(rms_norm, x, weight) is x
    ours, bare = overheads()
    target(f"warm dispatch, {ours:.2f} us, over a bare lookup, {bare:.2f} us", ours / bare, 1.5)


def test_a_length_never_seen(benchmark, target, free_choice):
    row = torch.ones(1, 4096)
    inputs = (row.expand(rows, -1) for rows in itertools.count(9))
    benchmark.pedantic(rms_norm, setup=lambda: ((next(inputs), weight), {}), rounds=100_000)
    cost = benchmark.stats.stats.mean * 1e6
    target(f"a new length, {cost:.1f} us, over warm dispatch", cost / overheads()[0], 20)
    tracemalloc.start()
    for _ in range(100_000):
        rms_norm(next(inputs), weight)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    print(f"peak memory over 100,000 more lengths: {peak / 2**20:.1f} MiB")
    assert len(rms_norm._router.decisions) <= MOST_DECISIONS


START_UP = """
import gc, time
started = time.perf_counter()
import torch
torch_done = time.perf_counter()
# Importing torch leaves a full collection due, which would fall on whatever allocates next.
gc.collect()
collected = time.perf_counter()
from popcorn.kernels import rms_norm
imported = time.perf_counter()
from popcorn.call import first_use
from popcorn.implementations import backends
from popcorn.selection import candidates, ranker
from popcorn.evidence.environment import Environment

# Rank as a Hopper GPU with every library would, which reads and fingerprints the most.
hopper = Environment("NVIDIA H200", "NVIDIA H200", "sm_90", "", "")
first_use.environment_of = ranker.environment_of = candidates.environment_of = lambda device: hopper
backends.install_refusal = backends.device_refusal = lambda *args: None
x = torch.empty(8, 4096, dtype=torch.bfloat16)
weight, before = x[0], time.perf_counter()
explained = rms_norm.explain(x, weight)
assert (explained.nominee or explained.backend) == "popcorn"
print(torch_done - started, imported - collected, time.perf_counter() - before)
"""


def start_up():
    """Medians of torch's import, Popcorn's, and the first choice, each in a new process, from bytecode as installed."""
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "POPCORN_CHECK_ON_FIRST_USE": "1"}
    command = [sys.executable, "-c", START_UP]
    runs = [subprocess.run(command, capture_output=True, check=True, env=env) for _ in range(10)][1:]
    return [statistics.median(column) for column in zip(*(map(float, run.stdout.split()) for run in runs), strict=True)]


def test_import_and_first_table_load(benchmark, target, local_cache):
    torch_s, import_s, load_s = benchmark.pedantic(start_up, rounds=1)
    target(f"import, {import_s * 1e3:.0f} ms, in % of torch's", 100 * import_s / torch_s, 5)
    target(f"table load, {load_s * 1e3:.0f} ms, in % of torch's import", 100 * load_s / torch_s, 5)

    shipped, local = shipped_store(), Store(local_cache)
    for op, copy in itertools.product(set(shipped.ops()) - {"rms_norm"}, range(9)):
        local.append(replace(record, created_ns=copy) for record in shipped.records(op))
    target("table load with ten times the other ops' records, over before", start_up()[2] / load_s, 1.2)
    shutil.rmtree(local_cache)
