"""The subprocess's work on one candidate: the judge's every case, and then a race with the incumbent."""

import contextlib
import gc
import statistics
import time
import traceback
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from popcorn import KERNELS
from popcorn.bench.loop.child import Announce
from popcorn.bench.loop.contenders import Contender, Saved, incumbents, load
from popcorn.bench.loop.decision import LEAST_GAIN, Laps, compare
from popcorn.bench.loop.history import basis_of
from popcorn.bench.loop.race import race
from popcorn.bench.terminal import CommandError
from popcorn.checks.device_lock import DeviceLock
from popcorn.declare.case import Case
from popcorn.declare.plan import Planned, check_cases
from popcorn.declare.samples import draw
from popcorn.evidence.cost import cost_us
from popcorn.evidence.record import REFERENCE, Record, Timing
from popcorn.implementations.implementation import Implementation
from popcorn.measure.faults import describe, is_out_of_memory
from popcorn.measure.timer import Step

_TURN_POLL_SECONDS = 0.2


class Timed(NamedTuple):
    """`calls` is the case's count in the workload, if there is one."""

    case: Case
    calls: int | None = None


class Order(NamedTuple):
    op: str
    basis: str
    device: torch.device
    timed: Sequence[Timed]
    candidate: Saved
    best: Saved | None


class Finding(NamedTuple):
    """`verdict` holds fields of an `Attempt`. Only a kept candidate has records."""

    verdict: dict[str, Any]
    records: Sequence[Record] = ()


class _Rejected(Exception):
    """Its arguments are the outcome and the reason."""


def evaluate(order: Order, announce: Announce) -> Finding:
    with contextlib.closing(DeviceLock(order.device)) as lock:
        evaluation = _Evaluation(order, announce, lock)
        try:
            return evaluation.run()
        except _Rejected as rejection:
            return Finding(evaluation.verdict(*rejection.args))


def _global_state() -> dict[str, object]:
    """The incumbent shares the process, so a change to one of these would bias the race."""
    return {
        "thread count": torch.get_num_threads(),
        "default dtype": torch.get_default_dtype(),
        "float32 matmul precision": torch.get_float32_matmul_precision(),
        "deterministic mode": torch.are_deterministic_algorithms_enabled(),
    }


class _Evaluation:
    def __init__(self, order: Order, announce: Announce, lock: DeviceLock) -> None:
        self._order, self._announce, self._lock = order, announce, lock
        self._op, self._device = KERNELS[order.op], order.device
        self._passes: dict[str, Record] = {}
        self._left_out = 0

    def verdict(self, outcome: str, reason: str) -> dict[str, Any]:
        return {"outcome": outcome, "reason": reason, "passed": len(self._passes), "left_out": self._left_out}

    def run(self) -> Finding:
        order, op = self._order, self._op
        self._announce("loading the incumbent", False)
        if basis_of(op) != order.basis:
            raise CommandError(f"the reference of {op.name} was changed after this command began")
        rivals = incumbents(op, [each.case for each in order.timed], self._device, order.best)
        for rival in rivals:
            rival.impl.load()
        state = _global_state()
        self._announce("importing the candidate", True)
        candidate = load(op, order.candidate)
        self._judge(candidate)
        if changed := [name for name, value in _global_state().items() if value != state[name]]:
            raise _Rejected("wrong", f"it changes torch's {changed[0]} for the whole process")

        judged = [pair for pair in zip(order.timed, rivals, strict=True) if repr(pair[0].case) in self._passes]
        if not judged:
            self._announce("choosing the cases to time", False)
            raise CommandError("the reference can judge none of them here")
        while not self._lock.try_timing():
            self._pause()
        laps = [self._race(timed, rival, candidate) for timed, rival in judged]
        # Values that it has not seen, after many calls have had their effect on its state.
        for timed, _ in judged:
            self._check(candidate, Planned(timed.case, 0), seed=1)
        return self._decide(candidate, laps, [timed.case for timed, _ in judged])

    def _judge(self, candidate: Contender) -> None:
        impl, timed = candidate.impl, self._order.timed
        for each in timed:
            if refusals := impl.refusals(each.case, self._device):
                raise _Rejected("wrong", f"it must take the timed case {each.case}, but {refusals[0].reason}")
        checks = check_cases(self._op.spec, self._device.type)
        taken = [item for item in checks if not impl.limit_refusals(item.case)]
        self._left_out = len(checks) - len(taken)
        # Limits must not be a way around the hazards.
        planned = [Planned(each.case, 0, thorough=bool(each.calls or self._left_out)) for each in timed]
        for item in [*taken, *planned]:
            known = self._passes.get(repr(item.case))
            if known is not None and known.thorough >= item.thorough:
                continue
            while not self._lock.try_checking():
                self._lock.release()
                self._pause()
            if record := self._check(candidate, item):
                self._passes[repr(item.case)] = record
            else:
                self._left_out += 1

    def _check(self, candidate: Contender, item: Planned, seed: int = 0) -> Record | None:
        """The pass; or None if this case cannot be judged here, whatever the implementation."""
        self._announce(f"checking {item.case}", True)
        with candidate.active():
            record = self._record(candidate.impl, item, seed)
            if record.status == "crash":
                self._print_traceback(candidate.impl, item.case)
        if record.status == "pass":
            return record
        if record.status == "skip" or (record.status == "oom" and self._reference_runs_out(item)):
            return None
        raise _Rejected("wrong" if record.status == "fail" else "crashed", f"{record.reason}, at {item.case}")

    def _record(self, impl: Implementation, item: Planned, seed: int = 0) -> Record:
        definition, case = self._op.definition, item.case
        try:
            return definition.check(
                impl, case, draw(definition.spec, case, self._device, seed), self._device, item.thorough
            )
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            return definition.record(impl, case, self._device, "oom", describe(error))

    def _reference_runs_out(self, item: Planned) -> bool:
        gc.collect()
        return self._record(self._op.definition.named(REFERENCE), item).status == "oom"

    def _print_traceback(self, impl: Implementation, case: Case) -> None:
        """A record holds one line of an error, and a compiler's message needs many."""
        try:
            Step(self._op.spec, impl.load(), case, draw(self._op.spec, case, self._device))()
        except Exception:
            traceback.print_exc()

    def _pause(self) -> None:
        self._announce("waiting for another command to finish measuring", False)
        time.sleep(_TURN_POLL_SECONDS)

    def _race(self, timed: Timed, rival: Contender, candidate: Contender) -> Laps:
        spec, case = self._op.spec, timed.case

        def cost(timing: Timing) -> float:
            return cost_us(timing, spec.tokens(case.dims), bool(case.grad))

        theirs, ours = race(spec, case, self._device, rival, candidate, self._announce)
        self._passes[repr(case)] = replace(self._passes[repr(case)], timing=sorted(ours, key=cost)[len(ours) // 2])
        return Laps(str(case), rival.label, timed.calls, [*map(cost, theirs)], [*map(cost, ours)])

    def _decide(self, candidate: Contender, laps: list[Laps], cases: list[Case]) -> Finding:
        found = compare(laps)
        against = " and ".join(dict.fromkeys(each.incumbent for each in laps))
        reason = f"{found.speedup:.3f}x the speed of {against}, with noise of {found.noise:.3f}"
        reason += "" if found.wins else f"; it needs more than {LEAST_GAIN + found.noise:.3f}x"
        verdict = self.verdict("kept" if found.wins else "not faster", reason) | found._asdict()
        verdict |= {"name": candidate.impl.name, "cases": [_summary(each) for each in laps]}
        return Finding(verdict, [*self._passes.values(), *map(self._baseline, cases)] if found.wins else ())

    def _baseline(self, case: Case) -> Record:
        """Dispatch ranks a timing only beside the reference's."""
        definition = self._op.definition
        self._announce(f"timing the reference at {case}", False)
        record = self._record(definition.named(REFERENCE), Planned(case, 0))
        if record.status != "pass":
            return record
        return definition.time(record, draw(definition.spec, case, self._device), self._device)


def _summary(laps: Laps) -> dict[str, Any]:
    return laps._asdict() | {name: statistics.median(getattr(laps, name)) for name in ("incumbent_us", "candidate_us")}
