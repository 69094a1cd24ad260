"""Checks and times the parts of a step in float8, at the sizes of the `dense` and `dense8b` workloads.

    python tests/benchmarks/float8_kernels.py [--search]

It prints the judge's verdicts, torch's scaled product in each of its modes, each kernel's share of the memory's
bandwidth, and a profile of a step. `--search` tries other tiles too. Checking and compiling run side by side, first.
"""

import argparse
import contextlib
import functools
import itertools
import os
import subprocess
import sys
import time
import traceback
from unittest import mock

import torch
from triton.testing import do_bench

import popcorn
from popcorn.backends.popcorn import configs
from popcorn.backends.popcorn.configs import Tile
from popcorn.backends.popcorn.float8 import mlp, norm, operands, tiles
from popcorn.declare.plan import dims_for, usual_case
from popcorn.declare.samples import draw
from popcorn.declare.short_case import short_case
from popcorn.kernels._float8 import E4M3, E5M2
from popcorn.measure.judge import judge

OPS, BACKEND = ("float8_linear", "float8_qkv", "float8_mlp", "float8_norm"), "popcorn:triton"
# Hidden, intermediate, and keys or values.
WIDTHS = {"dense": (2048, 8192, 512), "dense8b": (4096, 14336, 1024)}
TOKENS, COMPILERS = 16384, 8
SQUARES = [
    Tile(64, 64, 4),
    Tile(64, 64, 8),
    Tile(128, 64, 8),
    Tile(64, 128, 8),
    Tile(128, 32, 4),
]
SQUARES += [Tile(128, 128, 8), Tile(128, 128, 16), Tile(32, 64, 4)]


def normal(device, *shape):
    return torch.randn(shape, device=device, dtype=torch.bfloat16)


def microseconds(work):
    return 1000 * do_bench(work, warmup=2, rep=8, return_mode="median")


def check(name, device):
    """As on first use, then at a token count that nothing divides and a model's full widths."""
    op = popcorn.KERNELS[name]
    spec, function = op.spec, op.definition.named(BACKEND).load()
    real = usual_case(spec, dims_for(spec, 1001, spec.sizes.models[-1]), "bfloat16", True)
    for case, thorough in ((real, False), (short_case(spec, real), True)):
        verdict = judge(spec, function, case, draw(spec, case, device), device, thorough)
        shares = ", ".join(f"{each.error / each.budget:.2f}" for each in verdict.deviations)
        print(f"{name} {case.size_label()}: {verdict.status} {verdict.reason}; of budget {shares}", flush=True)


def kernels(tokens, hidden, intermediate, kv, device):
    """Each one's name, the bytes that it must move, its call, and the module, the setting and the values to search."""
    x, a, small = (normal(device, tokens, width) for width in (hidden, intermediate, kv))
    other, b, weight = torch.randn_like(x), torch.randn_like(a), normal(device, hidden, intermediate)
    scale, rstd = normal(device, hidden), torch.ones(tokens, device=device)
    rows, dy, down = (operands.quantised([each], kind) for each, kind in ((x, E4M3), (other, E5M2), (weight, E4M3)))
    gated, both = mlp.gated(a, b, False, True)
    scales, dtotal = mlp.gradient_scales(dy, down, both), torch.randn_like(x)
    largest = operands.token_scales(scales, rows.scales)[0]
    inputs = gated.scales, a, scales, rows.scales, largest

    def by_rows(name, *found):
        return tiles, name, [functools.partial(lambda tile, width: tile, tile) for tile in found]

    def for_norm(name, *found):
        return configs, name, [{hidden: tile} for tile in found]

    whole, narrow = tiles.whole_rows(intermediate).block, tiles.whole_rows(hidden).block
    wide = by_rows("gate", Tile(whole, 1, 8), Tile(whole, 1, 32), Tile(2048, 1, 4), Tile(2048, 1, 8))
    rowed = by_rows("whole_rows", Tile(narrow, 1, 2), Tile(narrow, 2, 8))
    bounds = by_rows("gradient_scales", Tile(narrow, 8, 8), Tile(512, 8, 4))
    kept = operands._up_to_date(weight, None)
    squares, none = (tiles, "TRANSPOSE", SQUARES[::2]), (None, "", [])
    forward = for_norm("FUSED_NORM_FORWARD", Tile(hidden, 1, 4), Tile(hidden, 1, 8))
    depths = [Tile(hidden, 1, 8, 3, 2), Tile(hidden, 1, 8, 3, 3), Tile(hidden, 1, 4, 3, 4), Tile(hidden, 2, 8, 3, 2)]
    h, i = x.numel(), a.numel()
    return [
        ("copy", 4 * i, a.clone, none),
        ("norm", 9 * h, lambda: norm.float8_norm(x, other, scale, 1e-6, 0.0), forward),
        (
            "norm's backward",
            9 * h,
            lambda: norm._backward(x, scale, rstd, other, dtotal, 0.0, (True, True)),
            for_norm("FUSED_NORM_BACKWARD", *depths),
        ),
        ("gate", 7 * i, lambda: mlp.gated(a, b, False, True), wide),
        (
            "gate's backward",
            9 * i,
            lambda: mlp.through_gate(both, inputs, (True,) * 3, False),
            (tiles, "GATE_BACKWARD", SQUARES),
        ),
        ("its bound", h, lambda: mlp.gradient_scales(dy, down, both), bounds),
        ("quantise", 3 * h, lambda: operands.quantised([x], E4M3), rowed),
        ("quantise three", 3 * (h + 2 * small.numel()), lambda: operands.quantised([x, small, small], E5M2), none),
        ("quantise a weight", 3 * weight.numel(), lambda: operands.weight_rows(weight), none),
        ("compare a weight", 2 * kept.starts.nbytes, lambda: operands._up_to_date(weight, kept), none),
        ("transpose", 2 * h, lambda: operands.columns(rows, E4M3), squares),
        ("transpose to one scale", 2 * h, lambda: operands.columns(dy, E5M2, rows.scales, largest), squares),
        ("transpose a weight", 2 * weight.numel(), lambda: operands.weight_columns([down]), none),
        ("largest scale", 8 * tokens, lambda: operands.token_scales(scales, rows.scales), none),
    ]


def trials(tokens, device, search):
    """While each is yielded, its tile is in force."""
    for workload, widths in WIDTHS.items():
        for name, moved, call, (module, setting, others) in kernels(tokens, *widths, device):
            yield f"\n{workload} {name}:", moved, call
            for other in others if search else ():
                tile = other(0) if callable(other) else next(iter(other.values())) if type(other) is dict else other
                with mock.patch.object(module, setting, other):
                    yield "x".join(map(str, tile)).removesuffix("x1x1"), moved, call


def time_kernels(device, search):
    print("\nKernels: us (TB/s); then other tiles, as block x rows x warps", end="")
    for label, moved, call in trials(TOKENS, device, search):
        spent = microseconds(call)
        print(
            f"{label} {spent:.0f} ({moved / spent / 1e6:.2f}) |" if "\n" in label else f" {label} {spent:.0f}", end=""
        )
    print(flush=True)


def time_products(device):
    print("\nProducts, TFLOP/s: bf16 | rowwise, fast | tensorwise, fast | bias and L2 error of rowwise, then of fast")
    for workload, (hidden, intermediate, kv) in WIDTHS.items():
        qkv, first = hidden + 2 * kv, 2 * intermediate
        forward = [(TOKENS, kv, hidden), (TOKENS, hidden, hidden), (TOKENS, intermediate, hidden)]
        backward = [(TOKENS, hidden, first), (TOKENS, intermediate, hidden), (TOKENS, hidden, qkv)]
        backward += [
            (first, hidden, TOKENS),
            (hidden, intermediate, TOKENS),
            (qkv, hidden, TOKENS),
            (hidden, hidden, TOKENS),
        ]
        shapes = [(E4M3, each) for each in (*forward, (TOKENS, hidden, intermediate))] + [(E5M2, s) for s in backward]
        for kind, (m, n, k) in shapes:
            a, b = normal(device, m, k), normal(device, n, k)
            left, right = operands.quantised([a], kind), operands.quantised([b], E4M3)
            modes = itertools.product(
                ((left.scales, right.scales.view(1, -1)), (left.scales[0], right.scales[0])), (False, True)
            )
            product = functools.partial(torch._scaled_mm, left.values, right.values.T, out_dtype=a.dtype)
            calls = [functools.partial(product, *scales, use_fast_accum=fast) for scales, fast in modes]
            rates = [2e-6 * m * n * k / microseconds(call) for call in (functools.partial(torch.mm, a, b.T), *calls)]
            truth = left._make(each[:128] for each in left).restored() @ right.restored().T
            misses = [call()[:128] - truth for call in calls[:2]]
            errors = [f"{(e * truth).sum() / truth.square().sum():.0e} {e.norm() / truth.norm():.1e}" for e in misses]
            print(
                workload,
                f"{m}x{n}x{k}",
                "e5m2" * (kind is E5M2),
                *(f"{r:.0f}" for r in rates),
                "|",
                *errors,
                flush=True,
            )


def profile_step(device):
    from model_training import by_work, now, profiling
    from model_workloads import WORKLOADS, batches, build

    workload = WORKLOADS["dense"] if device.type == "cuda" else WORKLOADS["dense"].tiny()
    model, batch = build(workload, device), {name: each.to(device) for name, each in batches(workload)[0].items()}
    optimizer = torch.optim.AdamW(model.parameters(), lr=workload.learning_rate, fused=True)

    def step():
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    popcorn.patch(model, float8=True)
    with contextlib.ExitStack() as stack:
        for name in OPS:
            stack.enter_context(popcorn.KERNELS[name][BACKEND])
        losses, started = [step(), step()], now(device)
        losses += [step() for _ in range(4)]
        spent, peak = (now(device) - started) / 4, torch.cuda.max_memory_allocated() / 2**30
        print(
            f"\ndense: {1000 * spent:.1f} ms a step, {peak:.1f} GiB; losses",
            *(f"{each:.3f}" for each in losses),
            flush=True,
        )
        with profiling(device) as (kernel_ms, launches):
            step()
    print({work: round(ms, 1) for work, ms in by_work(kernel_ms).items()}, launches.total(), "launches")
    for name, ms in kernel_ms.most_common(24):
        print(f"{ms:.2f} {launches[name]} {name[:64]}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--search", action="store_true", help="time other tiles too")
    parser.add_argument("--patience", type=float, default=300, help="seconds for checking and compiling")
    parser.add_argument("--part", help=argparse.SUPPRESS)
    args, deadline = parser.parse_args(), time.monotonic()
    if not torch.cuda.is_available():
        parser.error("it needs a CUDA GPU")
    device = torch.device("cuda", 0)
    os.environ["POPCORN_CHECK_ON_FIRST_USE"] = "0"
    if args.part in OPS:
        return check(args.part, device)
    if args.part == "step":
        return warm_up(device)
    if args.part:
        for _, _, call in itertools.islice(trials(128, device, args.search), int(args.part), None, COMPILERS):
            call()
        return None
    parts = [
        subprocess.Popen([sys.executable, *sys.argv, "--part", str(part)]) for part in (*OPS, "step", *range(COMPILERS))
    ]
    from model_workloads import LLAMA_1B, random_model

    random_model(LLAMA_1B, torch.device("meta"))
    for part in parts:
        with contextlib.suppress(subprocess.TimeoutExpired):
            part.wait(max(0, deadline + args.patience - time.monotonic()))
        part.kill()
    for stage in (profile_step, time_products, functools.partial(time_kernels, search=args.search)):
        try:
            stage(device)
        except Exception:
            traceback.print_exc(-4)
    return None


def warm_up(device):
    """Compiles the kernels of the step that are not float8's."""
    hidden = WIDTHS["dense"][0]
    x, weight, head = (
        normal(device, *shape).requires_grad_() for shape in ((4096, hidden), (hidden,), (128256, hidden))
    )
    y = popcorn.KERNELS["rms_norm"](x, weight, backend="popcorn")
    labels = torch.zeros(4096, dtype=torch.long, device=device)
    popcorn.KERNELS["linear_cross_entropy"](y, head, labels, backend="popcorn").backward()


if __name__ == "__main__":
    main()
