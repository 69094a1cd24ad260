"""`popcorn.tune`: traces a function, then checks and times the cases that it calls."""

import contextlib
import gc
import logging
import math
import os
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

from popcorn import KERNELS, ArgumentError, DispatchError, Explanation, Record, notices
from popcorn.bench import agenda
from popcorn.bench.arguments import CASE_SECONDS
from popcorn.call.first_use import first_use
from popcorn.call.settings import settings, trace
from popcorn.checks.tasks import Task
from popcorn.declare import samples
from popcorn.declare.case import Case
from popcorn.declare.messages import shortened
from popcorn.evidence.position import size_of
from popcorn.evidence.record import REFERENCE
from popcorn.evidence.store import all_stores, local_store
from popcorn.implementations.implementation import Implementation
from popcorn.selection.objective import Criteria
from popcorn.workload.items import Item

_log = logging.getLogger(__name__)


class Unmeasured(NamedTuple):
    op: str
    impl: str
    case: Case


@dataclass(frozen=True)
class Tuning:
    """`records` are the new ones. `choices` explains each measured case as dispatch now sees it.

    `left` is what the budget had no time for.
    """

    records: tuple[Record, ...]
    choices: tuple[Explanation, ...]
    left: tuple[Unmeasured, ...] = ()

    def __repr__(self) -> str:
        lines = [f"{each.op}{each.case} runs {each.backend}" for each in self.choices]
        failures = [repr(record) for record in self.records if record.status != "pass"]
        lines += [*failures, f"{len(self.records)} new records"]
        if self.left:
            counts = Counter(f"{each.op}[{each.impl}]" for each in self.left)
            left = ", ".join(f"{name} ({count})" for name, count in counts.items())
            lines.append(f"The budget ran out with {len(self.left)} left to measure: {left}. Tune again to go on.")
        return "\n".join(lines)


def tune(fn: Any, batch: Any = None, *, budget: float | None = None, workers: int | None = None) -> Tuning:
    """`fn` is a trainer, a model with a `batch`, or a function that runs your step, which is called once, uncompiled.

    A trainer or a model is tuned for training and for evaluation, and is left as it was.
    `budget` is in seconds; tuning again goes on where it stopped.
    """
    step = _step_of(fn, batch)
    for name, value, kind in [("budget", budget, "number of seconds"), ("workers", workers, "whole number")]:
        positive = isinstance(value, int | float) and not isinstance(value, bool) and value > 0
        if value is not None and not (positive and (name == "budget" or value % 1 == 0)):
            raise ArgumentError(f"tune: argument '{name}': expected a positive {kind}, got {shortened(repr(value))}")
    deadline = time.monotonic() + (budget or math.inf)
    stance = getattr(torch.compiler, "set_stance", contextlib.nullcontext)
    unwarned = notices.silenced("no evidence", "borrowed evidence")
    with trace(quiet=True) as traced, stance("force_eager"), unwarned, first_use.paused():
        step()
    if not traced.cases:
        culprit, remedy = ("function", "") if step is fn else ("model", ": call popcorn.patch on it first")
        raise DispatchError(f"tune: nothing to measure, since the {culprit} called no op on plain tensors{remedy}")
    records: list[Record] = []
    left: list[Unmeasured] = []
    grouped = {device: _longest_of_each_group(items) for device, items in traced.by_device().items()}
    for device, items in grouped.items():
        if device.type in ("cpu", "cuda") and os.name == "posix":
            records += _in_workers(items, device, workers, deadline)
        measured, unmeasured = _in_this_process(items, device, deadline)
        records += measured
        left += unmeasured
    settings.changed()
    choices = [_choice(item, device) for device, items in grouped.items() for item in items]
    return Tuning(tuple(records), tuple(choices), tuple(left))


def _step_of(subject: Any, batch: Any) -> Callable[[], object]:
    from popcorn.hf import rehearsal
    from popcorn.hf.trainers import is_trainer

    if batch is not None:
        if not isinstance(subject, torch.nn.Module):
            raise ArgumentError(f"tune: a batch goes with a model, not with a {type(subject).__name__}")
        return partial(rehearsal.with_batch, subject, batch)
    if is_trainer(subject):
        return partial(rehearsal.with_trainer, subject)
    if not callable(subject) or hasattr(subject, "get_input_embeddings"):
        expected = "a function that runs your step, a trainer, or a model and a batch"
        raise ArgumentError(f"tune: expected {expected}, got {type(subject).__name__}")
    step: Callable[[], object] = subject
    return step


def _group_of(op: str, case: Case) -> tuple[object, ...]:
    """Cases of one group differ only in their lengths, and by less than a factor of two in their tokens."""
    spec = KERNELS[op].spec
    size = size_of(spec, case)
    fixed = tuple(spec.fixed_dims(case.dims).items())
    return op, spec.kind(case), fixed, size.shape_class, size.huge, (size.tokens - 1).bit_length()


def _longest_of_each_group(items: list[Item]) -> list[Item]:
    """A pass speaks for shorter calls, and a timing for those near it."""
    groups = defaultdict(list)
    for item in items:
        groups[_group_of(item.op, item.case)].append(item)

    def elements(item: Item) -> int:
        return size_of(KERNELS[item.op].spec, item.case).elements

    return [max(group, key=elements)._replace(calls=sum(item.calls for item in group)) for group in groups.values()]


def _asked_with(op: str, case: Case) -> list[Criteria]:
    """How eager code has asked for this case's group."""
    seen, group = list(KERNELS[op]._router.chooser.ranker.seen.values()), _group_of(op, case)
    return [criteria for each, _, criteria in seen if not criteria.compiled and _group_of(op, each) == group]


def _choice(item: Item, device: torch.device) -> Explanation:
    """A case is explained as it was last asked for, since a lean call is ranked apart."""
    asked = _asked_with(item.op, item.case)
    return KERNELS[item.op]._router.chooser.explain(item.case, device, None, asked[-1] if asked else None)


def _could_run(impl: Implementation, op: str, case: Case) -> bool:
    """A lean call never runs the compiled reference, which is the slowest to measure."""
    return not impl.compiles_reference or {criteria.lean for criteria in _asked_with(op, case)} != {True}


def _for_a_worker(task: Task) -> bool:
    impl = KERNELS[task.op].definition.named(task.impl)
    return bool(impl.name == REFERENCE or impl.manifest) and _could_run(impl, task.op, task.planned.case)


def _in_workers(items: list[Item], device: torch.device, workers: int | None, deadline: float) -> list[Record]:
    """Workers can import Popcorn's own ops and backends only."""
    from popcorn.bench import fill
    from popcorn.checks import pool

    ops = [KERNELS[name] for name in dict.fromkeys(item.op for item in items) if KERNELS[name].definition.built_in]
    jobs = agenda.jobs(ops, (), device, None, all_stores(), items)
    for job in jobs:
        job.tasks = list(filter(_for_a_worker, job.tasks))
    journal = fill.Journal(local_store())
    if jobs := [job for job in jobs if job.tasks]:
        if device.type == "cuda":
            gc.collect()
            torch.cuda.empty_cache()
        groups = [pool.DeviceGroup([device], jobs)]
        fill.measure(groups, journal, (), workers and int(workers), CASE_SECONDS, deadline - time.monotonic())
    for problem in journal.problems:
        _log.warning(f"{problem}")
    for op in ops:
        op._router.look()
    return journal.records


def _in_this_process(items: list[Item], device: torch.device, deadline: float) -> tuple[list[Record], list[Unmeasured]]:
    """Takes whatever still lacks a record, so it also sees what the workers had no time for."""
    records: list[Record] = []
    left = []
    for item in items:
        router = KERNELS[item.op]._router
        for impl in router.checks.lacking(None, item.case, device, timed=True):
            if not _could_run(impl, item.op, item.case):
                continue
            if time.monotonic() >= deadline:
                left.append(Unmeasured(item.op, impl.name, item.case))
            else:
                arguments = samples.draw(router.spec, item.case, device)
                records += router.measure(partial(router.checks.ensure, impl.name, item.case, arguments, device, True))
    return records, left
