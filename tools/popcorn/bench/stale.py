"""Evidence that went stale and has not been measured again: what `fill --stale` measures, and a release refuses."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from popcorn import Op
from popcorn.bench import agenda
from popcorn.checks.tasks import Job
from popcorn.declare.kinds import read_kind
from popcorn.declare.plan import Planned, plan
from popcorn.errors import DeclarationError
from popcorn.evidence.cache import summarise
from popcorn.evidence.environment import environment_of
from popcorn.evidence.record import FAILURES, Record
from popcorn.evidence.store import Store
from popcorn.workload.items import option_values


def _key(op: Op, record: Record) -> tuple[Any, ...]:
    """A record from before the op gained a dim has the key of one that is made of its case now."""
    kind, dims = record.kind, op.spec.with_added_dims(record.case.dims)
    if dims != record.case.dims and (case := read_kind(kind).case(op.spec, dims)):
        kind = op.spec.kind(case)
    return record.environment.arch, record.impl, kind, *dims.items()


def outstanding(op: Op, records: Sequence[Record]) -> list[Record]:
    """Leaves out what can no longer be measured, because its implementation is gone or now refuses the case."""
    definition = op.definition
    fresh: dict[tuple[Any, ...], list[Record]] = defaultdict(list)
    stale: list[Record] = []
    for record in records:
        (stale if definition.staleness(record) else fresh[_key(op, record)]).append(record)
    return [
        record
        for record in stale
        if definition.takes(record.impl, record.kind, record.case.dims)
        and not any(
            entry.settles(record.thorough, record.timing is not None)
            and (entry.status in ("pass", *FAILURES) or record.status not in FAILURES)
            for entry in summarise(fresh[_key(op, record)])
        )
    ]


def pruned(op: Op, records: Sequence[Record]) -> list[Record]:
    """Without the stale ones, but for the failures whose case has not passed since."""
    passes = [record for record in records if record.status == "pass"]

    def stands(failure: Record) -> bool:
        later = (each for each in passes if each.created_ns > failure.created_ns and each.thorough >= failure.thorough)
        return all(_key(op, each) != _key(op, failure) for each in later)

    failures = [record for record in outstanding(op, records) if record.status in FAILURES and stands(record)]
    return [*(record for record in records if not op.definition.staleness(record)), *failures]


def jobs(
    ops: Sequence[Op], backends: Sequence[str], device: torch.device, stores: Sequence[Store], untuned: bool
) -> list[Job]:
    """Each case as it was measured before. Checks come first, since old timings still serve as hints."""
    chosen, arch = agenda.implementations(ops, backends, device), environment_of(device).arch
    grouped: dict[Any, Job] = {}
    for op in (op for op in ops if op.name in chosen):
        impls, timed_by_plan = {impl.name: impl for impl in chosen[op.name]}, _timed_cases(op, device)
        by_case = defaultdict(list)
        for record in outstanding(op, [record for store in stores for record in store.records(op.name)]):
            if record.environment.arch == arch and record.impl in impls:
                by_case[_key(op, record)].append(record)
        for key, runs in by_case.items():
            options = option_values(op.spec, _with_new_options(op, runs[-1]))
            case = runs[-1].case._replace(dims=op.spec.with_added_dims(runs[-1].case.dims), options=options)
            # A case that failed never reached its timing.
            timed = any(run.timing or (run.status != "pass" and key[2:] in timed_by_plan) for run in runs)
            planned = Planned(case, 0, any(run.thorough for run in runs), timed)
            rank = int(timed and not planned.thorough)
            job = grouped.setdefault((op.name, rank, agenda.kernel_group(op, case)), Job((rank,)))
            job.tasks.append(agenda.task(op, impls[runs[-1].impl], planned, untuned))
    return sorted(grouped.values(), key=lambda job: job.priority)


def _with_new_options(op: Op, record: Record) -> dict[str, Any]:
    return {option.name: record.case.options.get(option.name, option.default) for option in op.spec.options}


def _timed_cases(op: Op, device: torch.device) -> set[tuple[Any, ...]]:
    try:
        return {(op.spec.kind(each.case), *each.case.dims.items()) for each in plan(op.spec, device.type) if each.timed}
    except DeclarationError:
        return set()
