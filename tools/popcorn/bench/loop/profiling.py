"""`profile`: the kernels that one call launches, and their times."""

import argparse
import functools
import logging
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.profiler import ProfilerActivity, profile

from popcorn import KERNELS
from popcorn.bench.lookup import unknown
from popcorn.bench.loop import nsight
from popcorn.bench.loop.attempts import Loop
from popcorn.bench.loop.child import Announce, CandidateLost
from popcorn.bench.loop.contenders import Contender, Saved, incumbents, load
from popcorn.bench.loop.history import EXIT_CODES
from popcorn.bench.loop.report import print_json
from popcorn.bench.terminal import CommandError, Exit, duration, say, show_table
from popcorn.declare.case import Case
from popcorn.declare.samples import draw
from popcorn.measure.timer import Step

_log = logging.getLogger(__name__)
_WARM_UPS, _CALLS = 3, 5
_LONGEST_NAME = 80


class _Order(NamedTuple):
    """With neither `candidate` nor `backend`, the incumbent is meant."""

    op: str
    case: Case
    device: torch.device
    candidate: Saved | None
    backend: str | None
    best: Saved | None


def run(args: argparse.Namespace) -> int:
    loop = Loop(args)
    op, cases = loop.op, [each.case for each in loop.timed]
    if args.backend is not None and args.backend not in op.definition.implementations:
        raise unknown("backend", args.backend, op.definition.implementations)
    case = cases[0] if args.workload else max(cases, key=lambda c: (bool(c.grad), sum(op.spec.element_counts(c))))
    with tempfile.TemporaryDirectory(prefix="popcorn-loop-") as name:
        folder, candidate = Path(name), None
        if args.impl:
            file = loop.candidate_file(args.impl)
            loop.read(file).write(folder / "code")
            candidate = Saved(file.name, folder / "code" / file.name, file.parent)
        best = None if args.impl or args.backend else loop.incumbent()
        order = _Order(op.name, case, loop.device, candidate, args.backend, best)
        try:
            label, kernels = loop.child.call(functools.partial(_in_step, order, _kernels), folder / "log")
        except CandidateLost as lost:
            say(f"{(folder / 'log').read_text(errors='replace')}popcorn: error: {lost}", stderr=True)
            return EXIT_CODES[lost.outcome]
        if not args.json:
            # Nsight Compute replays each launch, and may take minutes.
            _show_kernels(f"{op.name}{case} by {label} on {loop.place.model}", loop.device, kernels)
        launches = _under_nsight(loop, order, folder) if loop.device.type == "cuda" and not args.no_ncu else []
    if args.json:
        about = {"op": op.name, "impl": label, "case": str(case), "device": loop.place.model}
        print_json(about | {"kernels": kernels, "nsight": [each._asdict() for each in launches]})
    elif launches:
        headers = ["kernel", "grid", "block", "time", "memory %", "compute %", "occupancy %", "registers"]
        show_table("Nsight Compute: each launch, from cold caches", headers, map(_launch_row, launches))
    return Exit.OK


def _in_step(order: _Order, observe: Callable[[Step], Any], announce: Announce) -> tuple[str, Any]:
    op, case, device = KERNELS[order.op], order.case, order.device
    announce("loading the implementation", order.candidate is not None)
    if order.candidate:
        side = load(op, order.candidate)
    elif order.backend:
        side = Contender(order.backend, op.definition.named(order.backend))
    else:
        (side,) = incumbents(op, [case], device, order.best)
    if refusals := side.impl.refusals(case, device):
        raise CommandError(f"{side.label} {refusals[0].reason}")
    announce(f"profiling {side.label} at {case}", order.candidate is not None)
    with side.active():
        step = Step(op.spec, side.impl.load(), case, draw(op.spec, case, device))
        _repeat(step, _WARM_UPS)
        return side.label, observe(step)


def _repeat(step: Step, calls: int) -> None:
    for _ in range(calls):
        step()
    if step.device.type == "cuda":
        torch.cuda.synchronize()


def _kernels(step: Step) -> list[dict[str, Any]]:
    """For one call, the longest first. A CPU launches nothing, so there it is each operator's own time."""
    on_gpu = step.device.type == "cuda"
    with profile(activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu]) as profiler:
        _repeat(step, _CALLS)
    counts: Counter[str] = Counter()
    times: dict[str, float] = defaultdict(float)
    for event in profiler.events() or ():
        # A named range shows on the GPU's timeline too, and covers the kernels inside it.
        if not on_gpu or (event.device_type.name == "CUDA" and not event.is_user_annotation):
            counts[event.name] += 1
            times[event.name] += event.time_range.elapsed_us() if on_gpu else event.self_cpu_time_total
    longest_first = sorted(times, key=lambda name: -times[name])
    return [{"name": name, "count": counts[name] / _CALLS, "time_us": times[name] / _CALLS} for name in longest_first]


def _mark_one_call(step: Step) -> None:
    with torch.cuda.profiler.profile():
        _repeat(step, 1)


def _under_nsight(loop: Loop, order: _Order, folder: Path) -> list[nsight.Launch]:
    """Many machines deny it the GPU's counters, so its failure is only a warning."""
    report = folder / "nsight.csv"
    if (launcher := nsight.launcher(report)) is None:
        return []
    problem = "it saw no kernel"
    report.touch()
    try:
        loop.child.call(functools.partial(_in_step, order, _mark_one_call), folder / "log", launcher)
    except CommandError as error:
        problem = str(error)
    text = report.read_text(errors="replace")
    if not (launches := nsight.launches(text)):
        _log.warning(f"Nsight Compute gave no figures: {' '.join(nsight.messages(text)) or problem}")
    return launches


def _show_kernels(title: str, device: torch.device, kernels: list[dict[str, Any]]) -> None:
    total = sum(each["time_us"] for each in kernels)
    rows = [
        [k["name"][:_LONGEST_NAME], f"{k['count']:g}", duration(k["time_us"]), f"{k['time_us'] / (total or 1):.0%}"]
        for k in kernels
    ]
    show_table(title, ["kernel" if device.type == "cuda" else "operator", "count", "time", "share"], rows)
    say(f"{duration(total)} a call in all.")


def _launch_row(launch: nsight.Launch) -> list[str]:
    time = "-" if launch.time_ns is None else duration(launch.time_ns / 1000)
    figures = ("-" if figure is None else f"{figure:.0f}" for figure in launch[4:])
    return [launch.kernel[:_LONGEST_NAME], launch.grid, launch.block, time, *figures]
