"""Works out what `fill` has to measure, and groups it so that each kernel compiles in one worker only."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from popcorn import DeclarationError, Op
from popcorn.bench.lookup import unknown
from popcorn.bench.terminal import CommandError, Exit, say
from popcorn.declare.case import dtype_named
from popcorn.declare.plan import Planned, plan
from popcorn.dispatch.backends import manifests
from popcorn.dispatch.implementation import Implementation
from popcorn.dispatch.workload import Item
from popcorn.evidence.cache import Entry
from popcorn.evidence.environment import environment_of
from popcorn.evidence.record import REFERENCE
from popcorn.evidence.store import Store
from popcorn.measure.probe import WHOLE_LIMIT


@dataclass(frozen=True)
class Task:
    """`memory` estimates the bytes that it needs on the device."""

    op: str
    impl: str
    planned: Planned
    memory: int


@dataclass
class Job:
    """Tasks that share compiled kernels. One worker checks them all, then times them side by side."""

    priority: tuple[int, ...]
    tasks: list[Task] = field(default_factory=list)


def implementations(
    ops: Sequence[Op], backends: Sequence[str], device: torch.device
) -> dict[str, list[Implementation]]:
    """For each op, what to measure. The reference is always among them, since timings count relative to it."""
    known = {name: impl for op in ops for name, impl in op.subject.implementations.items()}
    for name in backends:
        named = [impl for impl in known.values() if name in (impl.name, impl.backend)]
        if not named and name in manifests():
            raise CommandError(f"backend {name!r} implements none of {', '.join(op.name for op in ops)}")
        if not named:
            raise unknown("backend", name, known)
        if refusal := named[0].machine_refusal(device):
            lack = (
                " This machine has no CUDA GPU." if not torch.cuda.is_available() and "cuda" in refusal.reason else ""
            )
            raise CommandError(f"backend {name!r} {refusal.reason}.{lack}", Exit.CANNOT_RUN)
    chosen = {}
    for op in ops:
        impls = op.subject.implementations.values()
        wanted = [impl for impl in impls if not backends or {impl.name, impl.backend} & set(backends)]
        if wanted := [impl for impl in wanted if not impl.machine_refusal(device)]:
            chosen[op.name] = list(dict.fromkeys([op.subject.named(REFERENCE), *wanted]))
    return chosen


def jobs(
    ops: Sequence[Op],
    backends: Sequence[str],
    device: torch.device,
    limit: int | None,
    known: Sequence[Store],
    workload: Sequence[Item] | None = None,
) -> list[Job]:
    """What `known` lacks, most useful first: every op gets its first tier before any gets its second.

    A `workload` takes the place of the ops' own cases.
    """
    grouped: dict[Any, Job] = {}
    chosen = implementations(ops, backends, device)
    for op in (op for op in ops if op.name in chosen):
        try:
            cases = plan(op.spec, device.type) if workload is None else _planned(op, workload)
            tasks = list(_lacking(op, chosen[op.name], device, cases[:limit], known, REFERENCE in backends))
        except DeclarationError as error:
            if len(ops) == 1:
                raise
            say(f"skipped: {error}", stderr=True)
            continue
        places: dict[int, int] = defaultdict(int)
        for task in tasks:
            case, tier = task.planned.case, task.planned.tier
            manifest = op.subject.named(task.impl).manifest
            late = bool(manifest and manifest.slow_to_compile and tier > int(task.planned.timed))
            widths = tuple(op.spec.fixed_dims(case.dims).values())
            key = (
                op.name,
                tier,
                late and (task.impl, task.planned.timed),
                widths,
                tuple(case.dtypes.values()),
                repr(case.options),
            )
            if key not in grouped:
                rank = 2 * tier + late * (1 if task.planned.timed else 3)
                places[rank] += 1
                grouped[key] = Job((rank, places[rank]))
            grouped[key].tasks.append(task)
    return sorted(grouped.values(), key=lambda job: job.priority)


def _planned(op: Op, workload: Sequence[Item]) -> list[Planned]:
    return [Planned(item.case, 0, thorough=True, timed=True) for item in workload if item.op == op.name]


def _lacking(
    op: Op,
    impls: list[Implementation],
    device: torch.device,
    cases: Sequence[Planned],
    known: Sequence[Store],
    everything: bool,
) -> Iterator[Task]:
    """The reference needs no checking of its own unless `everything` asks for it."""
    place = environment_of(device)
    have = defaultdict(list)
    for entry in (entry for store in known for entry in store.entries(op.name)):
        impl = op.subject.implementations.get(entry.impl)
        if impl and (entry.environment, entry.library) == (place, impl.library) and not op.subject.staleness(entry):
            have[entry.impl, entry.kind, tuple(entry.dims.items())].append(entry)
    for planned in cases:
        case = planned.case
        for impl in impls:
            if impl.limit_refusals(case) or (impl.name == REFERENCE and not (planned.timed or everything)):
                continue
            entries = have[impl.name, op.spec.kind(case), tuple(case.dims.items())]
            if not any(_settles(entry, planned) for entry in entries):
                yield Task(op.name, impl.name, planned, _memory(op, impl, planned))


def _settles(entry: Entry, planned: Planned) -> bool:
    return entry.status != "pass" or (
        entry.thorough >= planned.thorough and (entry.timing is not None) >= planned.timed
    )


def _memory(op: Op, impl: Implementation, planned: Planned) -> int:
    """Inputs, their guarded copies, results and temporaries, plus the judge's float64 work on a sample."""
    case = planned.case
    counts = op.spec.element_counts(case)
    size = dtype_named(next(iter(case.dtypes.values()))).itemsize
    copies = (3 if impl.name != REFERENCE else 6) * (2 if case.grad else 1)
    sampled = sum(min(count, WHOLE_LIMIT) for count in counts)
    whole = sum(count for count, p in zip(counts, op.spec.present(case), strict=False) if not op.spec.has_length(p))
    return sum(counts) * size * copies + 64 * sampled + 32 * whole
