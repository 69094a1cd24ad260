"""Times Popcorn's public calls beside eager torch, Inductor, Liger and quack, in bf16, and prints Markdown tables.

python tests/benchmarks/kernel_targets.py [OP ...] [--backend popcorn] [--main-shapes]
"""

import argparse
import multiprocessing
import os
import statistics
import time
import warnings
from typing import NamedTuple

import torch
import torch._inductor.compile_fx
from rivals import rivals

from popcorn import KERNELS
from popcorn.declare.plan import dims_for, usual_case
from popcorn.declare.samples import draw
from popcorn.measure.timer import Step, time_step

WIDTHS, VOCABULARIES = (4096, 768, 2880, 8192), (128256, 32000, 50257, 262144)
# How often the forward and backward together must move the first tensor's bytes (for rope, those of q and k).
PASSES = {"rms_norm": 5, "layer_norm": 5, "add_rms_norm": 8, "rms_norm_gated": 8, "swiglu": 8, "geglu": 8}
PASSES |= {"softmax": 5, "rope": 4, "rotary_embedding": 4, "cross_entropy": 3, "selective_log_softmax": 3}
WALL_OPS = ("rms_norm", "layer_norm", "add_rms_norm", "rms_norm_gated", "rope", "rotary_embedding")
ROUNDS = 3


class Row(NamedTuple):
    section: str
    op: str
    tokens: int
    fixed: dict
    grad: bool = True
    main: bool = True
    alone: bool = False


def rows():
    for op in PASSES:
        spec = KERNELS[op].spec
        if "vocab" in spec.dims:
            tokens, shapes = 8192, [{"vocab": size} for size in VOCABULARIES]
        elif "head_dim" in spec.dims:
            tokens, shapes = 16384, spec.sizes.models
        else:
            widths = (14336, *WIDTHS[1:]) if op.endswith("glu") else WIDTHS
            tokens, shapes = 16384, [{spec.widths[0]: width} for width in widths]
        yield from (Row("training", op, tokens, fixed, main=place == 0) for place, fixed in enumerate(shapes))
    for op in ("rms_norm", "layer_norm", "swiglu", "rope"):
        yield Row("decoding", op, 8, KERNELS[op].spec.sizes.models[0], grad=False)
    heads = [{"hidden": 4096, "vocab": size} for size in VOCABULARIES]
    yield from (Row("head", "linear_cross_entropy", 8192, head, main=head is heads[0]) for head in heads)
    yield Row("head", "linear_cross_entropy", 8192, heads[0], grad=False)
    yield Row("head", "linear_cross_entropy", 81920, heads[0], alone=True)


def step_of(row, function):
    spec = KERNELS[row.op].spec
    case = usual_case(
        spec, dims_for(spec, row.tokens, row.fixed), "bfloat16", row.grad, {"bias": row.op == "layer_norm"}
    )
    arguments = draw(spec, case, torch.device("cuda", 0))
    for name in ("q", "k") if row.op == "rope" else ():
        # As an attention layer has them, which is also the layout in which Liger copies nothing.
        arguments[name] = arguments[name].transpose(1, 2).contiguous().transpose(1, 2)
    for name in {"labels"} & set(arguments):
        # An ignored row need not be read, which would flatter whoever skips it.
        arguments[name].clamp_(min=0)
    step = Step(spec, function, case, arguments)
    step.upstream = [g.fill_(1) if g.dim() == 0 else g for g in step.upstream]
    if row.op == "rope":
        step.upstream = [g.transpose(1, 2).contiguous().transpose(1, 2) for g in step.upstream]
    return step


def wall_us(step, repeats):
    torch.cuda.synchronize()
    started = time.perf_counter()
    for _ in range(repeats):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - started) / repeats * 1e6


def contenders(row):
    """Compiles each one. A rival that cannot take the shape is left out."""
    op = KERNELS[row.op]
    found = {"Popcorn": op} | ({} if row.alone else rivals(op, row.grad))
    for name, function in list(found.items()):
        try:
            if name != "eager" and not row.alone:
                step_of(row, function)()
        except Exception as error:
            if name == "Popcorn":
                raise
            print(f"{name} fails on {row.op} {row.fixed}: {type(error).__name__}: {str(error)[:100]!r}", flush=True)
            del found[name]
        torch.cuda.empty_cache()
    return found


def measure(row, functions):
    """For each contender: busy time, wall time and peak memory. Rounds are interleaved, so drift is shared."""
    steps = {name: step_of(row, function) for name, function in functions.items()}
    samples = {name: [] for name in steps}
    for _ in range(1 if row.alone else 3 * ROUNDS if row.section == "decoding" else ROUNDS):
        for name, step in steps.items():
            if row.section == "training":
                timing = time_step(step)
                samples[name].append((timing.busy_us, wall_us(step, max(3, int(2e4 / timing.wall_us))), 0))
            elif row.section == "decoding":
                samples[name].append((0, wall_us(step.forward, 500), 0))
            else:
                before = torch.cuda.memory_allocated()
                torch.cuda.reset_peak_memory_stats()
                step()
                samples[name].append((0, wall_us(step, 3), torch.cuda.max_memory_allocated() - before))
    moved = sum(leaf.nbytes for leaf in steps["Popcorn"].leaves[: 1 + (row.op == "rope")]) * PASSES.get(row.op, 0)
    chosen = KERNELS[row.op].explain(*steps["Popcorn"].args).backend
    return (
        {name: tuple(map(statistics.median, zip(*found, strict=True))) for name, found in samples.items()},
        moved,
        chosen,
    )


def work(assigned, backend, compiled, turn, results):
    warnings.simplefilter("ignore")
    try:
        for op in KERNELS.values() if backend else ():
            op[backend].__enter__()
        prepared = [(row, contenders(row)) for row in assigned]
    finally:
        compiled.wait()
    with turn:
        for row, functions in prepared:
            results.put((row, *measure(row, functions)))
            torch.cuda.empty_cache()
    # Exiting tears down a CUDA context, which would disturb whoever is timing.
    compiled.wait()


def machine_rates():
    source = torch.randn(2**29, dtype=torch.bfloat16, device="cuda")
    target, square = torch.empty_like(source), source[: 2**26].view(8192, 8192)
    copy, product = (
        min(wall_us(call, 10) for _ in range(3)) for call in (lambda: target.copy_(source), lambda: square @ square)
    )
    return 2 * source.nbytes / copy, 2 * 8192**3 / product


def table(headers, lines):
    print(
        "\n" + "\n".join("| " + " | ".join(map(str, line)) + " |" for line in [headers, ["---"] * len(headers), *lines])
    )


def best_rival(times, column):
    name = min((name for name in times if name != "Popcorn"), key=lambda name: times[name][column])
    return name, times[name][column]


def mark(value, holds):
    return f"{value:.2f}" + ("" if holds else " ✗")


def report(found, bytes_per_us, flops_per_us):
    training, decoding, head = [], [], []
    for row, times, moved, chosen in found:
        label = [
            f"`{row.op}`" + ("" if chosen == "popcorn" else f" ({chosen})"),
            "×".join(map(str, [row.tokens, *row.fixed.values()])),
        ]
        busy, wall, _ = times["Popcorn"]
        if row.section == "training":
            floor, (name, rival), (wall_name, rival_wall) = (
                moved / bytes_per_us,
                best_rival(times, 0),
                best_rival(times, 1),
            )
            training.append([
                *label, f"{floor:.0f}", f"{busy:.0f}", mark(busy / floor, busy <= 1.1 * floor), f"{name} {rival:.0f}",
                mark(busy / rival, busy <= 1.02 * rival), f"{wall:.0f}", f"{wall_name} {rival_wall:.0f}",
                mark(rival_wall / wall, row.op not in WALL_OPS or rival_wall >= 1.3 * wall),
            ])  # fmt: skip
        elif row.section == "decoding":
            versus, needed = ("Liger", 4) if row.op == "rope" else ("eager", 1)
            others = [
                f"{times[name][1]:.1f}" if name in times else "-" for name in ("eager", "Inductor", "Liger", "quack")
            ]
            ratio = times[versus][1] / wall if versus in times else float("nan")
            decoding.append([*label, f"{wall:.1f}", *others, f"{mark(ratio, ratio >= needed)} of {needed} × {versus}"])
        else:
            floor = (6 if row.grad else 2) * row.tokens * row.fixed["hidden"] * row.fixed["vocab"] / flops_per_us
            cells = [times.get(name) for name in ("Popcorn", "eager", "Inductor", "Liger")]
            cells = [f"{cell[1] / 1e3:.2f} ({cell[2] / 2**20:,.0f})" if cell else "-" for cell in cells]
            ratio = mark(wall / times["Inductor"][1], wall <= times["Inductor"][1]) if "Inductor" in times else "-"
            head.append([label[1] + ("" if row.grad else ", no gradient"), f"{floor / 1e3:.1f}", *cells, ratio])
    busy_headers = ["floor", "busy", "÷ floor", "best rival, busy", "÷ rival"]
    table(["forward and backward, µs", "shape", *busy_headers, "wall", "best rival, wall", "speed-up"], training)
    table(["forward, µs a call", "shape", "Popcorn", "eager", "Inductor", "Liger", "quack", "speed-up"], decoding)
    table(
        ["`linear_cross_entropy`, ms (extra MiB)", "floor", "Popcorn", "eager", "Inductor", "Liger", "÷ Inductor"], head
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*")
    parser.add_argument("--backend", help="force this backend instead of dispatching")
    parser.add_argument("--main-shapes", action="store_true", help="one shape an op")
    args = parser.parse_args()
    # Unlike is_available, this leaves CUDA uninitialised, which forked workers need.
    if not torch.cuda.device_count():
        raise SystemExit("This benchmark needs a CUDA GPU, and this machine has none.")
    wanted = [row for row in rows() if (row.main or not args.main_shapes) and (not args.ops or row.op in args.ops)]
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    context, count = multiprocessing.get_context("fork"), min(len(wanted), os.cpu_count(), 16)
    compiled, turn, results = context.Barrier(count), context.Lock(), context.Queue()
    shared = (args.backend, compiled, turn, results)
    workers = [context.Process(target=work, args=(wanted[at::count], *shared), daemon=True) for at in range(count)]
    for worker in workers:
        worker.start()
    found = []
    while len(found) < len(wanted) and not any(worker.exitcode for worker in workers):
        time.sleep(0.2)
        while not results.empty():
            found.append(results.get())
    for worker in workers:
        worker.kill()
        worker.join()
    bytes_per_us, flops_per_us = machine_rates()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}: ", end="")
    print(f"copies at {bytes_per_us / 1e6:.2f} TB/s, multiplies at {flops_per_us / 1e6:.0f} TFLOP/s.")
    report(sorted(found, key=lambda result: wanted.index(result[0])), bytes_per_us, flops_per_us)
    if len(found) < len(wanted):
        raise SystemExit(f"A worker failed, so {len(wanted) - len(found)} rows are missing.")


if __name__ == "__main__":
    main()
