"""Times Popcorn's public calls beside eager torch, Inductor, Liger and quack, in bf16, and prints Markdown tables.

python tests/benchmarks/kernel_targets.py [OP ...] [--backend popcorn] [--main-shapes]
"""

import argparse
import functools
import statistics
import time
from typing import NamedTuple

import torch
from pool import compile_together_then_time
from rivals import rivals

from popcorn import KERNELS
from popcorn.declare.plan import dims_for, usual_case
from popcorn.declare.samples import draw
from popcorn.measure.timer import Step, time_step
from popcorn.measure.trial import as_outputs

WIDTHS, VOCABULARIES = (4096, 768, 2880, 8192), (128256, 32000, 50257, 262144)
# How often the forward and backward together must move the first tensor's bytes (for rope, those of q and k).
PASSES = {"rms_norm": 5, "layer_norm": 5, "add_rms_norm": 8, "rms_norm_gated": 8, "swiglu": 8, "geglu": 8}
PASSES |= {"softmax": 5, "rope": 4, "rotary_embedding": 4, "cross_entropy": 3, "selective_log_softmax": 3}
WALL_OPS = ("rms_norm", "layer_norm", "add_rms_norm", "rms_norm_gated", "rope", "rotary_embedding")
RIVALS = ("eager", "Inductor", "Liger", "quack")
ROUNDS, STACK = 3, 8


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


def contenders(backend, row):
    """Compiles each one. A rival that cannot take the shape is left out."""
    op = KERNELS[row.op]
    if backend:
        op[backend].__enter__()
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


class Nothing(torch.autograd.Function):
    """The least that any kernel behind a Python autograd function can cost the host."""

    @staticmethod
    def forward(ctx, x, *others):
        ctx.count = len(others)
        return torch.empty_like(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient, *[None] * ctx.count


def stacked_wall_us(step, function):
    """A call's share of the wall time when, as in a model, one backward serves many calls."""
    layers = [
        [a.detach().requires_grad_(a.requires_grad) if torch.is_tensor(a) else a for a in step.args]
        for _ in range(STACK)
    ]
    leaves = [a for layer in layers for a in layer if torch.is_tensor(a) and a.requires_grad]

    def both():
        outputs = [output for layer in layers for output in as_outputs(function(*layer))]
        torch.autograd.grad(outputs, leaves, step.upstream * STACK)

    both()
    return wall_us(both, 3) / STACK


def sample(row, step, function):
    """Busy time, wall time, and then the stacked wall time or the peak memory."""
    if row.section == "decoding":
        return 0, wall_us(step.forward, 300), 0
    if row.section == "training":
        timing = time_step(step)
        stacked = stacked_wall_us(step, function) if row.op in WALL_OPS and row.main else 0
        return timing.busy_us, wall_us(step, max(3, int(1e4 / timing.wall_us))), stacked
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    step()
    return 0, wall_us(step, 1 if row.alone else 3), torch.cuda.max_memory_allocated() - before


def measure(row, functions):
    """Medians of interleaved rounds, so that the contenders share any drift in clocks."""
    steps = {name: step_of(row, function) for name, function in functions.items()}
    samples = {name: [] for name in steps}
    tenth = step_of(row._replace(tokens=row.tokens // 10), KERNELS[row.op]) if row.alone else None
    for _ in range(5 * ROUNDS if row.section == "decoding" else ROUNDS):
        for name, step in steps.items():
            samples[name].append(sample(row, step, functions[name]))
        if tenth:
            samples.setdefault("tenth", []).append((0, wall_us(tenth, 10), 0))
    times = {name: tuple(map(statistics.median, zip(*found, strict=True))) for name, found in samples.items()}
    ours = steps["Popcorn"]
    idle = wall_us(step_of(row, Nothing.apply), 100) if row.op == "rms_norm" and row.grad and row.main else None
    moved = sum(leaf.nbytes for leaf in ours.leaves[: 1 + (row.op == "rope")]) * PASSES.get(row.op, 0)
    return times, moved, KERNELS[row.op].explain(*ours.args).backend, idle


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


def label(row, chosen):
    name = f"`{row.op}`" + ("" if chosen == "popcorn" else f" (runs {chosen})")
    return [
        name,
        "×".join(map(str, [row.tokens, *row.fixed.values()])) + ("" if row.grad or row.tokens < 9 else ", no gradient"),
    ]


def versus(times, column, holds, speed_up=False):
    name, rival = best_rival(times, column)
    ours = times["Popcorn"][column]
    ratio = rival / ours if speed_up else ours / rival
    return [f"{ours:.0f}", f"{name} {rival:.0f}", mark(ratio, holds(ratio))]


def report(found, bytes_per_us, flops_per_us):
    busy, wall, decoding, head = [], [], [], []
    for row, times, moved, chosen, idle in found:
        names, ours = label(row, chosen), times["Popcorn"]
        if idle:
            print(f"An autograd function that launches nothing takes {idle:.0f} µs, forward and backward.")
        if row.section == "training":
            floor = moved / bytes_per_us
            against = versus(times, 0, lambda ratio: ratio <= 1.02)
            busy.append(
                [*names, f"{floor:.0f}", against[0], mark(ours[0] / floor, ours[0] <= 1.1 * floor), *against[1:]]
            )
            if ours[2]:
                wall.append(
                    [*names, *(c for at in (1, 2) for c in versus(times, at, lambda ratio: ratio >= 1.3, True))]
                )
        elif row.section == "decoding":
            rival, needed = ("Liger", 4) if row.op == "rope" else ("eager", 1)
            cells = [f"{times[name][1]:.1f}" if name in times else "-" for name in ("Popcorn", *RIVALS)]
            ratio = times[rival][1] / ours[1] if rival in times else float("nan")
            decoding.append([*names, *cells, f"{needed}× {rival}", mark(ratio, ratio >= needed)])
        else:
            floor = (6 if row.grad else 2) * row.tokens * row.fixed["hidden"] * row.fixed["vocab"] / flops_per_us
            cells = [times.get(name) for name in ("Popcorn", *RIVALS[:3])]
            cells = [f"{cell[1] / 1e3:.2f} ({cell[2] / 2**20:,.0f})" if cell else "-" for cell in cells]
            rival, most = ("tenth", 10.5) if row.alone else ("Inductor", 1)
            ratio = ours[1] / times[rival][1] if rival in times else float("nan")
            against = "a tenth of the tokens" if row.alone else rival
            head.append([*names, f"{floor / 1e3:.1f}", *cells, against, mark(ratio, ratio <= most)])
    table(["GPU-busy µs", "shape", "floor", "Popcorn", "÷ floor", "best rival", "÷ rival"], busy)
    table(["wall µs", "shape", "alone", "best rival", "speed-up", f"one of {STACK}", "best rival", "speed-up"], wall)
    table(["forward µs", "shape", "Popcorn", *RIVALS, "target", "speed-up"], decoding)
    table(["ms (extra MiB)", "shape", "floor", "Popcorn", *RIVALS[:3], "against", "ratio"], head)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*")
    parser.add_argument("--backend", help="force this backend instead of dispatching")
    parser.add_argument("--main-shapes", action="store_true", help="one shape an op")
    args = parser.parse_args()
    wanted = [row for row in rows() if (row.main or not args.main_shapes) and (not args.ops or row.op in args.ops)]
    prepare = functools.partial(contenders, args.backend)
    found = [(row, *result) for row, result in compile_together_then_time(wanted, prepare, measure)]
    bytes_per_us, flops_per_us = machine_rates()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}: ", end="")
    print(f"copies at {bytes_per_us / 1e6:.2f} TB/s, multiplies at {flops_per_us / 1e6:.0f} TFLOP/s.")
    report(found, bytes_per_us, flops_per_us)
    if len(found) < len(wanted):
        raise SystemExit(f"{len(wanted) - len(found)} rows failed.")


if __name__ == "__main__":
    main()
