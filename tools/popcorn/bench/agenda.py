"""Works out what `fill` has to measure, and groups it so that each kernel compiles in one worker only."""

import itertools
import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from popcorn import DeclarationError, Op
from popcorn.bench.cluster.shards import Shard
from popcorn.bench.lookup import unknown
from popcorn.bench.terminal import CommandError, Exit
from popcorn.checks.tasks import Job, Task, memory_for
from popcorn.checks.untuned import labelled
from popcorn.declare.case import Case
from popcorn.declare.plan import Planned, plan
from popcorn.evidence.cache import Entry
from popcorn.evidence.environment import environment_of
from popcorn.evidence.record import REFERENCE
from popcorn.evidence.store import Store
from popcorn.implementations.backends import manifests
from popcorn.implementations.implementation import Implementation
from popcorn.workload.items import Item

_log = logging.getLogger(__name__)


class Step(NamedTuple):
    """One case of the plan. Steps with one `group` share compiled kernels; `place` is its turn in the op's tier."""

    op: str
    planned: Planned
    group: tuple[Any, ...]
    place: int


def requested(ops: Sequence[Op], backends: Sequence[str]) -> dict[str, list[Implementation]]:
    """For each op, what the command line asks for, whether or not this machine can run it."""
    known = {name: impl for op in ops for name, impl in op.definition.implementations.items()}
    for name in backends:
        if any(name in (impl.name, impl.backend) for impl in known.values()):
            continue
        if name in manifests():
            raise CommandError(f"backend {name!r} implements none of {', '.join(op.name for op in ops)}")
        raise unknown("backend", name, known)

    def wanted(impl: Implementation) -> bool:
        if backends:
            return impl.name in backends or impl.backend in backends
        return not (impl.manifest and impl.manifest.on_request)

    return {op.name: impls for op in ops if (impls := list(filter(wanted, op.definition.implementations.values())))}


def implementations(
    ops: Sequence[Op], backends: Sequence[str], device: torch.device
) -> dict[str, list[Implementation]]:
    """For each op, what to measure. The reference is always among them, since timings count relative to it."""
    asked = requested(ops, backends)
    refusals = {impl: impl.machine_refusal(device) for impls in asked.values() for impl in impls}
    for name in backends:
        named = [refusal for impl, refusal in refusals.items() if name in (impl.name, impl.backend)]
        if reason := next((refusal.reason for refusal in named if refusal), None):
            lack = " This machine has no CUDA GPU." if not torch.cuda.is_available() and "cuda" in reason else ""
            if all(named):
                raise CommandError(f"backend {name!r} {reason}.{lack}", Exit.CANNOT_RUN)
            _log.info(f"skipped: part of backend {name!r} {reason}.{lack}")
    chosen = {}
    for op in ops:
        if runnable := [impl for impl in asked.get(op.name, ()) if not refusals[impl]]:
            chosen[op.name] = list(dict.fromkeys([op.definition.named(REFERENCE), *runnable]))
    return chosen


def steps(
    ops: Sequence[Op], backends: Sequence[str], device_type: str, limit: int | None, workload: Sequence[Item] | None
) -> dict[str, list[Step]]:
    """The whole plan, which no record and no installed library changes. A `workload` replaces the ops' own cases."""
    asked = requested(ops, backends)
    found: dict[str, list[Step]] = {}
    for op in (op for op in ops if op.name in asked):
        try:
            cases = plan(op.spec, device_type) if workload is None else _planned(op, workload)
        except DeclarationError as error:
            if len(ops) == 1:
                raise
            _log.info(f"skipped: {error}")
            continue
        places: dict[int, dict[Any, int]] = defaultdict(dict)
        for planned in cases[:limit]:
            group, tier = kernel_group(op, planned.case), places[planned.tier]
            found.setdefault(op.name, []).append(Step(op.name, planned, group, tier.setdefault(group, len(tier))))
    return found


def jobs(
    ops: Sequence[Op],
    backends: Sequence[str],
    device: torch.device,
    limit: int | None,
    known: Sequence[Store],
    workload: Sequence[Item] | None = None,
    shard: Shard | None = None,
    untuned: bool = False,
) -> list[Job]:
    """What `known` lacks, most useful first.

    Every implementation of every op gets its first checks; then every op its first tier, and so on. The order comes
    from the whole plan, so a run that was cut short goes on where it stopped.
    """
    chosen = implementations(ops, backends, device)
    whole = steps(ops, backends, device.type, limit, workload)
    mine = set((shard or Shard(1, 1)).share(_rounds(whole)))
    grouped: dict[Any, Job] = {}
    for op in (op for op in ops if op.name in chosen and op.name in whole):
        have = _recorded(op, device, known, untuned)
        opening = _opening(whole[op.name], chosen[op.name])
        for index, step in enumerate(whole[op.name]):
            if (op.name, index) not in mine:
                continue
            planned = step.planned
            for impl, wanted in _lacking(op, chosen[op.name], planned, have, REFERENCE in backends):
                slow = bool(impl.manifest and impl.manifest.slow_to_compile)
                first = index in opening and (planned.timed or impl.name in opening[index])
                late = slow and not first and planned.tier > int(planned.timed)
                rank = -1 if first else 2 * planned.tier + late * (1 if planned.timed else 3)
                key = (op.name, rank, late and (impl.name, planned.timed), planned.tier, step.group)
                job = grouped.setdefault(key, Job((rank, planned.tier, step.place)))
                job.tasks.append(task(op, impl, wanted, untuned))
    return sorted(grouped.values(), key=lambda job: job.priority)


def kernel_group(op: Op, case: Case) -> tuple[Any, ...]:
    return tuple(op.spec.fixed_dims(case.dims).values()), tuple(case.dtypes.values()), repr(case.options)


def task(op: Op, impl: Implementation, planned: Planned, untuned: bool) -> Task:
    package = impl.manifest.autotuned if untuned and impl.manifest else None
    return Task(op.name, impl.name, planned, memory_for(op.spec, planned.case)[impl.name == REFERENCE], package)


def _planned(op: Op, workload: Sequence[Item]) -> list[Planned]:
    return [Planned(item.case, 0, thorough=True, timed=True) for item in workload if item.op == op.name]


def _rounds(whole: dict[str, list[Step]]) -> list[list[list[tuple[str, int]]]]:
    """Cases of one tier, timed or not, cost alike, so each shard gets its share of each sort."""
    rounds: dict[Any, dict[Any, list[tuple[str, int]]]] = defaultdict(lambda: defaultdict(list))
    for name in sorted(whole):
        for index, step in enumerate(whole[name]):
            rounds[step.planned.tier, step.planned.timed][name, step.group].append((name, index))
    return [list(rounds[sort].values()) for sort in sorted(rounds)]


def _opening(cases: Sequence[Step], impls: Sequence[Implementation]) -> dict[int, set[str]]:
    """By index, whose first forward or backward check a case is: the earliest within that implementation's limits."""
    opening = defaultdict(set)
    for impl, grad in itertools.product(impls, (False, True)):
        for index, step in enumerate(cases):
            case = step.planned.case
            if step.planned.thorough and bool(case.grad) == grad and not impl.limit_refusals(case):
                opening[index].add(impl.name)
                break
    return opening


def _recorded(op: Op, device: torch.device, known: Sequence[Store], untuned: bool) -> dict[Any, list[Entry]]:
    """A tuned record settles a case for an untuned run, but not the reverse."""
    place = environment_of(device)
    have = defaultdict(list)
    for entry in (entry for store in known for entry in store.entries(op.name)):
        if (impl := op.definition.implementations.get(entry.impl)) is None:
            continue
        same_library = entry.library == impl.library or (untuned and entry.library == labelled(impl.library))
        if entry.environment == place and same_library and not op.definition.staleness(entry):
            have[entry.impl, entry.kind, tuple(entry.dims.items())].append(entry)
    return have


def _lacking(
    op: Op, impls: Sequence[Implementation], planned: Planned, have: dict[Any, list[Entry]], everything: bool
) -> Iterator[tuple[Implementation, Planned]]:
    """The reference is only timed, with no hazards, unless `everything` asks for them."""
    case = planned.case
    kind, dims = op.spec.kind(case), tuple(case.dims.items())
    for impl in impls:
        baseline = impl.name == REFERENCE and not everything
        if impl.limit_refusals(case) or (baseline and not planned.timed):
            continue
        wanted = planned._replace(thorough=False) if baseline else planned
        if not any(entry.settles(wanted.thorough, wanted.timed) for entry in have.get((impl.name, kind, dims), ())):
            yield impl, wanted
