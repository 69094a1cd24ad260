"""Decides what is checked on first use, and when: the best of what borrowed timings nominate, before the call runs."""

import contextlib
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from popcorn.call.settings import settings
from popcorn.checks.tasks import FIRST_USE_SWITCH, Job, Task, memory_for
from popcorn.declare.case import Case
from popcorn.declare.kinds import read_kind
from popcorn.declare.plan import Planned
from popcorn.declare.short_case import MOST_ELEMENTS, short_case
from popcorn.errors import FallbackWarning
from popcorn.evidence.admission import failures_to_try
from popcorn.evidence.environment import environment_of
from popcorn.evidence.record import Record
from popcorn.evidence.store import local_store, switched_on
from popcorn.implementations.catalog import CATALOG, definition_of
from popcorn.implementations.implementation import Implementation
from popcorn.notices import warn_once
from popcorn.selection.objective import Criteria
from popcorn.torch_private import running_node


class Call(NamedTuple):
    """`frozen` names the one implementation that it may run."""

    op: str
    case: Case
    device: torch.device
    criteria: Criteria
    frozen: str | None = None


# Takes a model and the call that needs a check, and gives the model's other calls.
Forecast = Callable[[Any, Call], Iterable[Call]]


class _Paused(threading.local):
    active = False


class FirstUse:
    def __init__(self) -> None:
        self.forecasts: weakref.WeakKeyDictionary[Any, Forecast] = weakref.WeakKeyDictionary()
        self._paused = _Paused()
        self.reset()

    def reset(self) -> None:
        self.has_warned = self._gave_up = False
        self._postponed: dict[Any, Call] = {}
        self._unchecked: set[tuple[str, str]] = set()
        self._lock = threading.RLock()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        before, self._paused.active = self._paused.active, True
        try:
            yield
        finally:
            self._paused.active = before

    def nominee(self, call: Call) -> str | None:
        """What this call would have checked, and would run if that passed."""
        job = self._job(call) if self._may_check(call.device) else None
        return job.tasks[0].impl if job else None

    def is_postponing(self, device: torch.device) -> bool:
        """No choice is remembered meanwhile, so that the next call that may check comes here."""
        return bool(self._postponed) and _is_a_bad_moment(device)

    def before(self, call: Call) -> None:
        """Never raises for a check's sake: the call then runs what was checked earlier, or the reference."""
        if not self._may_check(call.device) or not ((job := self._job(call)) or self._postponed):
            return
        if _is_a_bad_moment(call.device):
            if job and (key := (call.device, repr(job.tasks[-1]))) not in self._postponed:
                self._postponed[key] = call
                settings.changed(recompile=False)
            return
        from popcorn.checks.on_first_use import CannotCheck

        with self._lock:
            waiting, self._postponed = [call, *self._postponed.values()], {}
            try:
                for device in dict.fromkeys(each.device for each in waiting):
                    self._settle([each for each in waiting if each.device == device])
            except CannotCheck as error:
                self._gave_up = True
                self._warn(f"no more kernels are checked on first use, because {error}")

    def serves(self, device: torch.device) -> bool:
        return settings.frozen is None and self._may_check(device)

    def _may_check(self, device: torch.device) -> bool:
        if self._gave_up or self._paused.active or not environment_of(device).is_gpu:
            return False
        is_off = os.environ.get(FIRST_USE_SWITCH, "").strip() and not switched_on(FIRST_USE_SWITCH)
        return not (is_off or switched_on("POPCORN_SKIP_REPORTS"))

    def _settle(self, waiting: list[Call]) -> None:
        from popcorn.checks.on_first_use import MOST_SECONDS, CannotCheck, check, turn_to_check

        deadline, device = time.monotonic() + MOST_SECONDS, waiting[0].device
        calls = [*waiting, *(each for model, tell in list(self.forecasts.items()) for each in tell(model, waiting[0]))]
        with turn_to_check(deadline):
            # A nominee that fails makes way for the next.
            while jobs := self._jobs(calls):
                if time.monotonic() > deadline:
                    raise CannotCheck(f"they took over {MOST_SECONDS:g} s: `popcorn fill` has no such limit")
                done = check(jobs, device, deadline, _store)
                self._unchecked.update(done.unchecked)
                for (op, impl), reason in done.unchecked.items():
                    self._warn(f"{op}[{impl!r}] cannot be checked: {reason}")
                for record in done.records:
                    kernel, folder = f"{record.op}[{record.impl!r}]", local_store().records_folder(record.op)
                    if record.status == "timeout":
                        raise CannotCheck(f"the check of {kernel} hung (delete {folder} to try it again)")
                    if record.status == "crash":
                        self._warn(f"{kernel} crashed in its check: {record.reason} (delete {folder} to try it again)")

    def _jobs(self, calls: Iterable[Call]) -> list[Job]:
        jobs = {}
        for call in calls:
            CATALOG[call.op]._router.look()
            if job := self._job(call):
                jobs[repr(job.tasks)] = job
        return list(jobs.values())

    def _job(self, call: Call) -> Job | None:
        """For the best nominee that has a check still to come. Workers can import only built-in ops and backends."""
        definition, ranker = definition_of(call.op), CATALOG[call.op]._router.chooser.ranker
        if not definition.built_in or (settings.frozen and not call.frozen):
            return None
        nominees = (
            [definition.named(call.frozen)] if call.frozen else ranker.nominees(call.case, call.device, call.criteria)
        )
        able = (impl for impl in nominees if impl.manifest and (call.op, impl.name) not in self._unchecked)
        return next((Job((), tasks) for impl in able if (tasks := _tasks(call, impl))), None)

    def _warn(self, problem: str) -> None:
        self.has_warned = True
        consequence = "calls run the reference unless another kernel has passed"
        warn_once(FallbackWarning, f"{problem}; {consequence}", topic="first use")


def _tasks(call: Call, impl: Implementation) -> list[Task]:
    """Its failures elsewhere or before an edit come first, as far as they are small."""
    spec, place = definition_of(call.op).spec, environment_of(call.device)
    evidence = CATALOG[call.op]._router.chooser.index.of(impl.name)
    if (own := short_case(spec, call.case)) is None or impl.limit_refusals(own):
        return []
    failed = [(read_kind(e.kind).case(spec, e.dims), e.thorough) for e in failures_to_try(evidence, call.case, place)]
    # Compiled code runs the forward alone once more, in the backward.
    alone = [own._replace(grad=())] if call.criteria.compiled and not impl.has_split else []
    wanted = [*failed, *((case, True) for case in (*alone, own))]
    distinct = {(spec.kind(case), *case.dims.values()): (case, thorough) for case, thorough in wanted if case}
    return [
        Task(call.op, impl.name, Planned(case, 0, thorough), memory_for(spec, case)[0])
        for case, thorough in distinct.values()
        if sum(spec.element_counts(case)) <= MOST_ELEMENTS and not impl.limit_refusals(case)
        if not evidence.on(place).has(spec.kind(case), case.dims, thorough)
    ]


def _store(record: Record) -> None:
    router = CATALOG[record.op]._router
    router.chooser.index.add([record])
    router.forget()


def _is_a_bad_moment(device: torch.device) -> bool:
    """A graph is being captured, or a backward runs, where a checkpoint must recompute what its forward computed."""
    return running_node() is not None or (device.type == "cuda" and torch.cuda.is_current_stream_capturing())


first_use = FirstUse()
