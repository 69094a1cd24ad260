"""Turns a case into a ranking, and remembers rankings for nearby lengths."""

import math
from dataclasses import replace
from typing import Any

import torch

from popcorn.declare.case import Case
from popcorn.declare.spec import HUGE
from popcorn.dispatch import selection
from popcorn.dispatch.explanation import Explanation, caveats
from popcorn.dispatch.implementation import Implementation
from popcorn.dispatch.ledger import Ledger
from popcorn.dispatch.notices import warn_once
from popcorn.dispatch.selection import Call, Candidate
from popcorn.dispatch.subject import Subject
from popcorn.errors import UnvalidatedWarning
from popcorn.evidence.environment import environment_of
from popcorn.evidence.record import REFERENCE

BUCKETS_PER_DOUBLING = 4
MOST_RANKINGS = 2048


class Chooser:
    def __init__(self, subject: Subject, ledger: Ledger) -> None:
        self._subject, self._ledger = subject, ledger
        self._flat = not set(subject.spec.widths).isdisjoint(subject.spec.lengths)
        self.blocked: dict[tuple[str, str], str] = {}
        self.forget()

    def forget(self) -> None:
        self._rankings: dict[Any, tuple[list[Candidate], list[Candidate]]] = {}
        self._measured: dict[torch.device, set[tuple[int, ...]]] = {}

    def order(self, case: Case, device: torch.device) -> list[Implementation]:
        """What to try, best first, ending with the reference."""
        (assessed, best), is_new = self._assessed(case, device)
        if any(each.impl.limits and each.impl.limit_refusals(case) for each in best):
            best = selection.ranked(self._with_limits(assessed, case, device))
        if is_new:
            self._announce(self._with_limits(assessed, case, device), best[0], case, device)
        order = []
        for each in best:
            order.append(each.impl)
            if each.impl.name == REFERENCE:
                break
        return order

    def explain(self, case: Case, device: torch.device, forced: str | None) -> Explanation:
        candidates = self._with_limits(self._assessed(case, device, remember=False)[0][0], case, device)
        best = selection.ranked(candidates)
        notes = ["the backend is forced"] if forced else caveats(best[0], case)
        if not forced and self._lacks_evidence(candidates):
            notes.append(f"nothing else is measured for this call: {self._remedy()}")
        everyone = (*best, *(each for each in candidates if each.objection))
        name = forced or best[0].impl.name
        return Explanation(self._subject.spec.name, name, case, environment_of(device).device, everyone, tuple(notes))

    def _assessed(
        self, case: Case, device: torch.device, remember: bool = True
    ) -> tuple[tuple[list[Candidate], list[Candidate]], bool]:
        spec, rankings = self._subject.spec, self._rankings
        stand_in = self._stand_in(case, device)
        kind = spec.kind(case)
        key = (kind, device, *stand_in.values())
        if (known := rankings.get(key)) is not None:
            return known, False
        call = Call(spec, case._replace(dims=stand_in))
        assessed = [
            Candidate(impl, f"raised earlier in this process: {self.blocked[impl.name, kind]}")
            if (impl.name, kind) in self.blocked
            else selection.assess(self._ledger, impl, call, device)
            for impl in self._subject.implementations.values()
        ]
        known = assessed, selection.ranked(assessed)
        if len(rankings) >= MOST_RANKINGS:
            rankings.clear()
        if remember:
            rankings[key] = known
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
        refused = {each.impl.name: each.impl.refusals(case, device) for each in assessed}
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
