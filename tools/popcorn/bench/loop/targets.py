"""`targets`: ranks ops by how far their fastest implementation is from the roofline."""

import argparse
import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from popcorn import KERNELS, Op
from popcorn.bench import roofline
from popcorn.bench.lookup import ops_named, split_names
from popcorn.bench.loop.report import print_json
from popcorn.bench.terminal import CommandError, Exit, duration, say, show_table
from popcorn.declare.case import Case
from popcorn.declare.kinds import read_kind
from popcorn.declare.spec import OpSpec
from popcorn.evidence.admission import admit
from popcorn.evidence.cache import Entry
from popcorn.evidence.cost import cost_us, scaled
from popcorn.evidence.environment import default_device, environment_of
from popcorn.evidence.index import Entries, entries_in
from popcorn.evidence.position import Position
from popcorn.evidence.record import Timing
from popcorn.evidence.store import all_stores
from popcorn.workload.items import Item, read_workload

_log = logging.getLogger(__name__)


class _Point(NamedTuple):
    """The fastest implementation at one measured case."""

    entry: Entry
    timing: Timing
    case: Case
    work: roofline.Work


class _Gap(NamedTuple):
    case: Case
    impl: str
    weight: float
    measured_us: float
    floor_us: float
    estimated: bool = False

    @property
    def gain_us(self) -> float:
        return self.weight * max(0.0, self.measured_us - self.floor_us)


class Target(NamedTuple):
    """Times are totals over a workload, or else means over the timed cases."""

    op: str
    gain_us: float
    measured_us: float
    floor_us: float
    cases: int
    estimated: int
    worst_case: str
    fastest_there: str


def run(args: argparse.Namespace) -> Exit:
    names = {op.name for op in ops_named(args.ops)} if split_names(args.ops) else set(KERNELS)
    workload = [item for item in read_workload(args.workload) if item.op in names] if args.workload else None
    if workload == []:
        raise CommandError(f"{args.workload} has no case of {', '.join(args.ops)}")
    names = {item.op for item in workload} if workload else names
    stored = _entries(names)
    model = _model(stored, args.on)
    points = {name: _fastest(KERNELS[name], entries, model) for name, entries in stored.items()}
    seen = ((each.work, each.timing.busy_us or each.timing.host_us) for found in points.values() for each in found)
    rates = roofline.DEVICE_RATES.get(model or "") or roofline.best_seen(seen)
    gaps = {name: _gaps(KERNELS[name].spec, found, rates, workload) for name, found in points.items() if rates}
    targets = [_target(name, found) for name, found in gaps.items() if found]
    targets.sort(key=lambda each: (-each.gain_us, each.op))
    unmeasured = sorted(names - {each.op for each in targets})
    if args.json:
        ranked = [each._asdict() for each in targets]
        print_json({"device": model, "floor": rates and rates.source, "targets": ranked, "unmeasured": unmeasured})
        return Exit.OK
    if targets and rates:
        scope = "over the workload" if workload else "a call, as a mean over the timed cases"
        headers = ["op", "to gain", "measured", "floor", "over floor", "cases", "most to gain at", "fastest there"]
        show_table(f"Time to gain on {model}, {scope}", headers, map(_row, targets))
        say(f"The floor's rates: {rates.source}.")
    if unmeasured:
        listed = ", ".join(unmeasured) if workload or args.ops else f"{len(unmeasured)} ops"
        say(f"Not timed{f' on {model}' if model else ''}: {listed}. `popcorn fill` measures them.")
    return Exit.OK


def _entries(names: set[str]) -> dict[str, Entries]:
    """By op, local ones first. No op is loaded for this."""
    stores = all_stores()
    found = {name: entries for name in sorted(names) if (entries := entries_in(stores, name))}
    for problem in (problem for store in stores for problem in store.problems):
        _log.warning(f"{problem}")
    return found


def _model(stored: dict[str, Entries], asked: str | None) -> str | None:
    """This machine's GPU if it has records. Otherwise the device that has the most, and a GPU before a CPU."""
    counts = Counter(entry.environment for entries in stored.values() for entry, _ in entries if entry.timing)
    places = [each for each in counts if asked is None or asked.lower() in f"{each.device} {each.model}".lower()]
    if asked is not None and not places:
        models = ", ".join(sorted({each.model for each in counts})) or "no device"
        raise CommandError(f"--on {asked}: no such timings; there are some for {models}")
    here = environment_of(default_device()).model
    places.sort(key=lambda each: (each.device == "cpu", each.model != here, -counts[each], each))
    return places[0].model if places else None


def _fastest(op: Op, entries: Entries, model: str | None) -> list[_Point]:
    """Of those that dispatch could run: a stale timing, or one that is not admitted, sets no pace."""
    evidence_of = op.definition.evidence_from(entries)
    by_case: dict[tuple[str, str], dict[str, tuple[Entry, Timing]]] = defaultdict(dict)
    for entry, _ in entries:
        known = entry.environment.model == model and entry.impl in op.definition.implementations
        if known and entry.timing and op.definition.staleness(entry) is None:
            by_case[entry.kind, str(entry.dims)].setdefault(entry.impl, (entry, entry.timing))
    points = []
    for rivals in by_case.values():
        for entry, timing in sorted(rivals.values(), key=lambda pair: _cost(*pair)):
            case = read_kind(entry.kind).case(op.spec, entry.dims)
            if case and not admit(evidence_of(entry.impl), case, entry.environment).objection:
                points.append(_Point(entry, timing, case, roofline.work_of(op.spec, case)))
                break
    return points


def _cost(entry: Entry, timing: Timing) -> float:
    return cost_us(timing, entry.size.tokens, entry.grad)


def _gaps(spec: OpSpec, points: list[_Point], rates: roofline.Rates, workload: Sequence[Item] | None) -> list[_Gap]:
    if workload is None:
        return [
            _Gap(case, entry.impl, 1 / len(points), _cost(entry, timing), rates.floor_us(work))
            for entry, timing, case, work in points
        ]
    return [_estimate(spec, item, points, rates) for item in workload if item.op == spec.name and points]


def _estimate(spec: OpSpec, item: Item, points: list[_Point], rates: roofline.Rates) -> _Gap:
    """A case that was never timed is taken to be as far from its floor as the nearest that was."""
    call, grad = Position(spec, item.case), bool(item.case.grad)
    near = min(points, key=lambda p: (p.entry.grad != grad, call.distance(p.entry) + (p.entry.kind != call.kind)))
    floor = rates.floor_us(roofline.work_of(spec, item.case))
    exact = (near.entry.kind, near.entry.dims) == (call.kind, item.case.dims)
    timing = near.timing if exact else scaled(near.timing, floor / rates.floor_us(near.work))
    return _Gap(item.case, near.entry.impl, item.calls, cost_us(timing, call.size.tokens, grad), floor, not exact)


def _target(op: str, gaps: list[_Gap]) -> Target:
    worst = max(gaps, key=lambda gap: gap.gain_us)
    return Target(
        op,
        gain_us=sum(gap.gain_us for gap in gaps),
        measured_us=sum(gap.weight * gap.measured_us for gap in gaps),
        floor_us=sum(gap.weight * gap.floor_us for gap in gaps),
        cases=len(gaps),
        estimated=sum(gap.estimated for gap in gaps),
        worst_case=f"{worst.case.size_label()} {worst.case.dtype_label()}{' with backward' * bool(worst.case.grad)}",
        fastest_there=worst.impl,
    )


def _row(target: Target) -> list[str]:
    times = map(duration, (target.gain_us, target.measured_us, target.floor_us))
    cases = f"{target.cases} ({target.estimated} estimated)" if target.estimated else str(target.cases)
    over = f"{target.measured_us / target.floor_us:.2f}x"
    return [target.op, *times, over, cases, target.worst_case, target.fastest_there]
