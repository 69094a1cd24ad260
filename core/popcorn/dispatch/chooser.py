"""Turns a case into a ranking, and remembers rankings for nearby lengths."""

import math
from dataclasses import replace
from typing import Any

import torch

from popcorn.declare.case import Case
from popcorn.declare.spec import HUGE
from popcorn.dispatch import selection
from popcorn.dispatch.backends import Refusal
from popcorn.dispatch.compiled_cost import for_compiled_code
from popcorn.dispatch.explanation import Explanation, caveats
from popcorn.dispatch.implementation import Implementation
from popcorn.dispatch.ledger import Ledger
from popcorn.dispatch.notices import warn_once
from popcorn.dispatch.objective import Aim
from popcorn.dispatch.selection import Call, Candidate
from popcorn.dispatch.settings import settings
from popcorn.dispatch.subject import Subject
from popcorn.errors import DispatchError, UnvalidatedWarning
from popcorn.evidence.environment import environment_of
from popcorn.evidence.record import FAILURES, REFERENCE

BUCKETS_PER_DOUBLING = 4
MOST_RANKINGS = 2048


class Chooser:
    def __init__(self, subject: Subject, ledger: Ledger) -> None:
        self._subject, self._ledger = subject, ledger
        self._flat = not set(subject.spec.widths).isdisjoint(subject.spec.lengths)
        self.blocked: dict[tuple[str, str], str] = {}
        # What `freeze` asks again.
        self.seen: dict[Any, tuple[Case, torch.device, Aim]] = {}
        self.forget()

    def forget(self) -> None:
        self._rankings: dict[Any, tuple[list[Candidate], list[Candidate]]] = {}
        self._measured: dict[torch.device, set[tuple[int, ...]]] = {}

    def order(self, case: Case, device: torch.device, aim: Aim) -> list[Implementation]:
        """What to try, best first, ending with the reference. A frozen choice comes alone."""
        if (frozen := self._frozen(case, device, aim)) is not None:
            return [frozen]
        (assessed, best), is_new = self._assessed(case, device, aim)
        if any(each.impl.limits and each.impl.objections(case) for each in best):
            best = selection.ranked(self._with_limits(assessed, case, device), aim)
        if is_new and not aim.compiled:
            self._announce(self._with_limits(assessed, case, device), best[0], case, device)
        order = []
        for each in best:
            order.append(each.impl)
            if each.impl.name == REFERENCE:
                break
        return order

    def is_unmeasured(self, case: Case, device: torch.device, aim: Aim) -> bool:
        return settings.frozen is None and self._lacks_evidence(self._assessed(case, device, aim)[0][0])

    def recorded_failure(self, impl: Implementation, case: Case, device: torch.device) -> str | None:
        evidence = [] if impl.name == REFERENCE else self._ledger.fresh(impl.name, environment_of(device))
        return selection.recorded_failure(Call(self._subject.spec, case), evidence) if evidence else None

    def admits_every_length(self, impl: Implementation, case: Case, device: torch.device) -> bool:
        """A failure blocks the lengths nearest to it, which a graph for many lengths cannot step around."""
        call = Call(self._subject.spec, case)
        evidence = self._ledger.fresh(impl.name, environment_of(device))
        failures = [each.entry for each in evidence if each.entry.status in FAILURES and each.entry.kind == call.kind]
        varying = [name for name in self._subject.spec.lengths if name in case.dims]
        lengths = [{name: entry.dims[name] for name in varying} for entry in failures]
        cases = [case, *(case._replace(dims=case.dims | each) for each in lengths)]
        if any(selection.recorded_failure(Call(self._subject.spec, each), evidence) for each in cases):
            return False
        return settings.frozen is not None or selection.admitting_pass(call, evidence)[0] is not None

    def _frozen(self, case: Case, device: torch.device, aim: Aim) -> Implementation | None:
        if (frozen := settings.frozen) is None:
            return None
        spec, impl = self._subject.spec, frozen.choice(self._subject, case, device, aim)
        if failure := self.recorded_failure(impl, case, device):
            raise DispatchError(f"{spec.name}[{impl.name!r}] is frozen in {frozen.path}, but here: {failure}")
        return impl

    def explain(self, case: Case, device: torch.device, forced: str | None, aim: Aim | None = None) -> Explanation:
        aim = aim or Aim(settings.objective)
        candidates = self._with_limits(self._assessed(case, device, aim, remember=False)[0][0], case, device)
        best = selection.ranked(candidates, aim)
        if forced:
            notes = ["the backend is forced"]
        elif settings.frozen and (frozen := self._frozen(case, device, aim)):
            forced, notes = frozen.name, [f"the choice is frozen in {settings.frozen.path}"]
        else:
            notes = caveats(best[0], case)
            notes += [f"the objective is {aim.objective}"] if aim.objective.name != "time" else []
            if self._lacks_evidence(candidates):
                notes.append(f"nothing else is measured for this call: {self._remedy()}")
        if aim.compiled and self._subject.spec.empty_results is None:
            notes.append("in compiled code, torch stands for the inlined reference")
        everyone = (*best, *(each for each in candidates if each.objection))
        name = forced or best[0].impl.name
        return Explanation(self._subject.spec.name, name, case, environment_of(device).device, everyone, tuple(notes))

    def _assessed(
        self, case: Case, device: torch.device, aim: Aim, remember: bool = True
    ) -> tuple[tuple[list[Candidate], list[Candidate]], bool]:
        spec, rankings = self._subject.spec, self._rankings
        stand_in = self._stand_in(case, device)
        kind = spec.kind(case)
        key = (kind, device, aim, *stand_in.values())
        if (known := rankings.get(key)) is not None:
            return known, False
        call = Call(spec, case._replace(dims=stand_in))
        assessed = [
            Candidate(impl, f"raised earlier in this process: {self.blocked[impl.name, kind]}")
            if (impl.name, kind) in self.blocked
            else selection.assess(self._ledger, impl, call, device)
            for impl in self._subject.implementations.values()
        ]
        if aim.compiled:
            forward = Call(spec, call.case._replace(grad=()))
            assessed = for_compiled_code(
                call,
                assessed,
                lambda each: selection.assess(self._ledger, each.impl, forward, device),
                spec,
            )
        known = assessed, selection.ranked(assessed, aim)
        if len(rankings) >= MOST_RANKINGS:
            rankings.clear()
        if remember:
            rankings[key] = known
            if len(self.seen) < MOST_RANKINGS:
                self.seen.setdefault(key, (case, device, aim))
        return known, True

    def _stand_in(self, case: Case, device: torch.device) -> dict[str, int]:
        """The dims by which this case is ranked: its own if they were measured, else those of its lengths' bucket."""
        spec, dims, measured = self._subject.spec, case.dims, self._measured
        if device not in measured:
            usable = [impl for impl in self._subject.implementations.values() if not impl.machine_refusal(device)]
            evidence = [each for impl in usable for each in self._ledger.fresh(impl.name, environment_of(device))]
            measured[device] = {tuple(each.entry.dims.values()) for each in evidence}
        if tuple(dims.values()) in measured[device]:
            return dims
        bucketed = dims | {name: _bucket(dims[name], name in spec.widths) for name in spec.lengths if name in dims}
        # Rounding must not move a call across the line past which offsets need 64 bits.
        near_huge = math.prod(dims.values()) > HUGE / 2 and HUGE / 2 < max(spec.element_counts(case)) < 2 * HUGE
        other_class = self._flat and spec.shape_class(bucketed) != spec.shape_class(dims)
        return dims if near_huge or other_class else bucketed

    @staticmethod
    def _with_limits(assessed: list[Candidate], case: Case, device: torch.device) -> list[Candidate]:
        def refusals(impl: Implementation) -> list[Refusal]:
            return [refusal] if (refusal := impl.machine_refusal(device)) else impl.objections(case)

        refused = {each.impl.name: refusals(each.impl) for each in assessed}
        reasons = {name: "; ".join(refusal.reason for refusal in found) for name, found in refused.items() if found}
        return [
            replace(each, objection=reasons[each.impl.name], unmeasured=False) if each.impl.name in reasons else each
            for each in assessed
        ]

    @staticmethod
    def _lacks_evidence(candidates: list[Candidate]) -> bool:
        rivals = [each for each in candidates if each.impl.name != REFERENCE]
        reference_timed = any(each.timed_by for each in candidates if each.impl.name == REFERENCE)
        return not any(each.timed_by for each in rivals) and (not reference_timed or any(e.unmeasured for e in rivals))

    def _remedy(self) -> str:
        module = "" if self._subject.built_in else " --import <its module>"
        return f"run `popcorn fill {self._subject.spec.name}{module}`, or pass bench=True to measure this very call"

    def _announce(self, candidates: list[Candidate], winner: Candidate, case: Case, device: torch.device) -> None:
        call = f"{self._subject.spec.name}{case} on {environment_of(device).device}"
        if self._lacks_evidence(candidates):
            message = f"no evidence for {call}, so the torch reference runs; {self._remedy()}"
            warn_once(UnvalidatedWarning, message, topic="no evidence")
        elif notes := caveats(winner, case):
            message = f"{call} runs {winner.impl.name}, but {' and '.join(notes)}; {self._remedy()}"
            warn_once(UnvalidatedWarning, message, topic="borrowed evidence")


def _bucket(size: int, keep_remainder: bool) -> int:
    if size <= 8:
        return size
    middle = round(2 ** (round(math.log2(size) * BUCKETS_PER_DOUBLING) / BUCKETS_PER_DOUBLING))
    return middle - middle % 8 + size % 8 if keep_remainder else middle
