"""Turns a case into a ranking, and remembers rankings for nearby lengths."""

import itertools
import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from popcorn.declare.case import Case
from popcorn.declare.spec import HUGE
from popcorn.evidence.environment import environment_of
from popcorn.evidence.index import Lookup
from popcorn.evidence.position import Position
from popcorn.evidence.record import REFERENCE
from popcorn.implementations.backends import Refusal
from popcorn.implementations.definition import OpDefinition
from popcorn.implementations.implementation import Implementation
from popcorn.selection.candidates import Candidate, assess, if_it_passed, ranked
from popcorn.selection.compiled_cost import for_compiled_code
from popcorn.selection.explanation import Explanation, caveats
from popcorn.selection.objective import Criteria

BUCKETS_PER_DOUBLING = 4
MOST_RANKINGS = 2048
_TUNE = "`popcorn.tune(step)`, or bench=True on a call, measures what you really run"


class Doubt(NamedTuple):
    topic: str
    message: str


@dataclass(slots=True)
class _Ranking:
    """`best` has the candidates that are in, and `hoped` also those that lack only a check here."""

    assessed: list[Candidate]
    best: list[Candidate]
    hoped: list[Candidate]
    is_met: bool = False


class Ranker:
    def __init__(self, definition: OpDefinition, evidence_of: Lookup) -> None:
        self._definition, self._evidence_of = definition, evidence_of
        self._flat = not set(definition.spec.widths).isdisjoint(definition.spec.lengths)
        self.blocked: dict[tuple[str, str], str] = {}
        # What `freeze` asks again.
        self.seen: dict[Any, tuple[Case, torch.device, Criteria]] = {}
        self.forget()

    def forget(self) -> None:
        self._rankings: dict[Any, _Ranking] = {}
        self._measured: dict[torch.device, set[tuple[int, ...]]] = {}

    def order(self, case: Case, device: torch.device, criteria: Criteria) -> tuple[list[Implementation], bool]:
        """What to try, best first, ending with the reference; and whether this ranking is a new one."""
        ranking, is_new = self._assessed(case, device, criteria)
        best = ranking.best
        if any(each.impl.limits and each.impl.objections(case) for each in best):
            best = ranked(self._with_limits(ranking.assessed, case, device), criteria)
        order = []
        for each in best:
            order.append(each.impl)
            if each.impl.name == REFERENCE:
                break
        return order, is_new

    def nominees(self, case: Case, device: torch.device, criteria: Criteria) -> list[Implementation]:
        """What lacks only a check here, and by its timings would beat all that may run now. The best comes first."""
        ranking, _ = self._assessed(case, device, criteria, quietly=True)
        out = {each.impl for each in ranking.assessed if each.objection}
        takers = (each.impl for each in ranking.hoped if not each.impl.objections(case))
        return list(itertools.takewhile(out.__contains__, takers))

    def doubt(self, case: Case, device: torch.device, criteria: Criteria) -> Doubt | None:
        """Where the ranking rests on no evidence, or on none for this very call."""
        candidates = self._candidates(case, device, criteria)
        winner = ranked(candidates, criteria)[0]
        call = f"{self._definition.spec.name}{case} on {environment_of(device).device}"
        if self._lacks_evidence(candidates):
            first, *others = self._assessed(case, device, criteria, quietly=True)[0].hoped
            if others and first.impl.name == REFERENCE:
                return None
            remedy = self._remedy(candidates, criteria)
            return Doubt("no evidence", f"no evidence for {call}, so the torch reference runs; {remedy}")
        checked_here = winner.admitted_by and not winner.admitted_by.remoteness and not winner.admitted_by.entry.timing
        if (notes := caveats(winner, case)) and not checked_here:
            remedy = f"nothing need be done, but {_TUNE}"
            message = f"{call} runs {winner.impl.name}, but {' and '.join(notes)}; {remedy}"
            return Doubt("borrowed evidence", message)
        return None

    def is_unmeasured(self, case: Case, device: torch.device, criteria: Criteria) -> bool:
        return self._lacks_evidence(self._assessed(case, device, criteria)[0].assessed)

    def explain(
        self,
        case: Case,
        device: torch.device,
        criteria: Criteria,
        imposed: str | None = None,
        why: str = "",
        nominee: str | None = None,
    ) -> Explanation:
        """`imposed` runs whatever the ranking says. `nominee` is what the call would have checked first."""
        spec, candidates = self._definition.spec, self._candidates(case, device, criteria)
        best, notes = ranked(candidates, criteria), [why]
        if not imposed:
            notes = caveats(best[0], case)
            notes += [f"the objective is {criteria.objective}"] if criteria.objective.name != "time" else []
            if nominee:
                notes.append(f"the first such call checks {nominee} on this GPU, and runs it instead if it passes")
            elif self._lacks_evidence(candidates):
                notes.append(f"nothing else is measured for this call: {self._remedy(candidates, criteria)}")
        if criteria.compiled and spec.empty_results is None:
            notes.append("in compiled code, torch stands for the inlined reference")
        everyone = (*best, *(each for each in candidates if each.objection))
        name = imposed or best[0].impl.name
        return Explanation(spec.name, name, case, environment_of(device).device, everyone, tuple(notes), nominee)

    def _candidates(self, case: Case, device: torch.device, criteria: Criteria) -> list[Candidate]:
        return self._with_limits(self._assessed(case, device, criteria, quietly=True)[0].assessed, case, device)

    def _assessed(
        self, case: Case, device: torch.device, criteria: Criteria, quietly: bool = False
    ) -> tuple[_Ranking, bool]:
        """Also whether a real call meets this ranking for the first time. One that asks `quietly` is no real call."""
        spec, rankings = self._definition.spec, self._rankings
        stand_in = self._stand_in(case, device)
        key = (spec.kind(case), device, criteria, *stand_in.values())
        if (known := rankings.get(key)) is None:
            if len(rankings) >= MOST_RANKINGS:
                rankings.clear()
            known = rankings[key] = self._ranking(Position(spec, case._replace(dims=stand_in)), device, criteria)
        if is_new := not (quietly or known.is_met):
            known.is_met = True
            if len(self.seen) < MOST_RANKINGS:
                self.seen.setdefault(key, (case, device, criteria))
        return known, is_new

    def _ranking(self, call: Position, device: torch.device, criteria: Criteria) -> _Ranking:
        spec, kind, place = self._definition.spec, call.kind, environment_of(device)
        assessed = [
            Candidate(impl, f"raised earlier in this process: {self.blocked[impl.name, kind]}")
            if (impl.name, kind) in self.blocked
            else assess(self._evidence_of, impl, call, device, criteria.deterministic)
            for impl in self._definition.implementations.values()
        ]
        hoped = [if_it_passed(self._evidence_of, each, call, place) for each in assessed]
        if criteria.compiled:
            forward = Position(spec, call.case._replace(grad=()))

            def forward_of(each: Candidate) -> Candidate:
                return assess(self._evidence_of, each.impl, forward, device, criteria.deterministic)

            def hoped_forward_of(each: Candidate) -> Candidate:
                return if_it_passed(self._evidence_of, forward_of(each), forward, place)

            # The inlined reference needs no check, so Inductor's timings price it wherever they are from.
            eager = [hope if hope.impl.compiles_reference else each for each, hope in zip(assessed, hoped, strict=True)]
            assessed = for_compiled_code(call, eager, forward_of, spec)
            hoped = for_compiled_code(call, hoped, hoped_forward_of, spec)
        return _Ranking(assessed, ranked(assessed, criteria), _worth_a_check(ranked(hoped, criteria)))

    def _stand_in(self, case: Case, device: torch.device) -> dict[str, int]:
        """The dims by which this case is ranked: its own if they were measured, else those of its lengths' bucket."""
        spec, dims, measured = self._definition.spec, case.dims, self._measured
        if device not in measured:
            usable = [impl for impl in self._definition.implementations.values() if not impl.machine_refusal(device)]
            evidence = [each for impl in usable for each in self._evidence_of(impl.name).on(environment_of(device)).all]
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
        priced = any(each.timed_by or not each.objection for each in rivals)
        return not priced and (not reference_timed or any(each.unmeasured for each in rivals))

    def _remedy(self, candidates: list[Candidate], criteria: Criteria) -> str:
        if criteria.deterministic:
            return "to see what repeats bit for bit, run `popcorn.tune` or pass bench=True with determinism on"
        if any(each.timed_by for each in candidates):
            return f"the op is measured here, but not for this kind of call: {_TUNE}"
        module = "" if self._definition.built_in else " --import <its module>"
        return f"run `popcorn fill {self._definition.spec.name}{module}` once on this machine; or {_TUNE}"


def _worth_a_check(hoped: list[Candidate]) -> list[Candidate]:
    """Inductor compiles anew for each hazard, so it is checked only where nothing else would beat the reference."""
    winners = itertools.takewhile(lambda each: each.impl.name != REFERENCE, hoped)
    if all(each.impl.compiles_reference for each in winners):
        return hoped
    return [each for each in hoped if each.admitted_by or not each.impl.compiles_reference]


def _bucket(size: int, keep_remainder: bool) -> int:
    """Never a shorter length, for which a pass might speak that does not speak for this one."""
    if size <= 8:
        return size
    top = round(2 ** (math.ceil(math.log2(size) * BUCKETS_PER_DOUBLING) / BUCKETS_PER_DOUBLING))
    return top + (size - top) % 8 if keep_remainder else top
