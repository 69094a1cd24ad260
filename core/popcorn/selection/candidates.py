"""Ranks an op's implementations for one call, from evidence alone."""

import functools
import math
from collections import defaultdict
from dataclasses import dataclass, replace

import torch

from popcorn.evidence.admission import admit
from popcorn.evidence.cache import Entry
from popcorn.evidence.cost import cost_us, scaled
from popcorn.evidence.environment import Environment, environment_of
from popcorn.evidence.findings import Evidence, Finding, Findings
from popcorn.evidence.index import Lookup
from popcorn.evidence.position import Position
from popcorn.evidence.record import REFERENCE, Timing
from popcorn.implementations.implementation import Implementation
from popcorn.selection.objective import Criteria

MEMORY_TIE = 1.01
# A backward in Python varies far more on the host than torch's own, so a narrow win on host time is not trusted.
PYTHON_BACKWARD_MARGIN = 1.25
FURTHEST_SCALING = 4.0
# With few tokens a timing shows little but fixed costs, so it speaks only for calls of up to this many times as many.
FEW_TOKENS, REACH_OF_FEW = 256, 32
OTHER_ENVIRONMENT, OTHER_OPTION, OTHER_PRECISION, OTHER_CODE = 0.25, 0.3, 1.0, 1.0
# Stands for a reference that could not be timed because it did not fit: anything that does fit beats it.
_OUT_OF_MEMORY = Timing(1e12, 0.0, peak_bytes=2**50)


@dataclass(frozen=True)
class Candidate:
    """`cost` and `memory` are multiples of the reference's. A candidate with an `objection` is out.

    `expected` is its timing for this call, and `unit_us` the reference's cost beside that.
    """

    impl: Implementation
    objection: str = ""
    unmeasured: bool = False
    admitted_by: Finding | None = None
    timed_by: Finding | None = None
    cost: float = math.inf
    memory: float = 1.0
    failed: bool = False
    expected: Timing | None = None
    unit_us: float = 1.0


def _kind_gap(kind: str, other: str) -> float:
    """Timings may be borrowed from other dtypes and options. Passes never are."""
    if kind == other:
        return 0.0
    mine, theirs = kind.split(), other.split()
    precision = mine[0].endswith("16") != theirs[0].endswith("16")
    return OTHER_OPTION * len(set(mine) ^ set(theirs)) + OTHER_PRECISION * precision


@functools.cache
def _options(kind: str) -> frozenset[str]:
    """Its options and tensors, without their dtypes."""
    return frozenset(word.partition(":")[0] for word in kind.split() if not word.startswith("autocast="))


def _nearest_timings(call: Position, found: Findings) -> list[Finding]:
    """The nearest for each set of options that is closest to the call's, nearest first.

    Options come before size, since one of them can take a reference off its fused path and make it ten times slower.
    """

    def gap(each: Finding) -> tuple[float, bool]:
        borrowed = _kind_gap(call.kind, each.entry.kind) + OTHER_ENVIRONMENT * each.remoteness
        return call.distance(each.entry) + borrowed + OTHER_CODE * bool(each.stale), each.shipped

    def speaks(entry: Entry) -> bool:
        reaches = entry.size.tokens >= FEW_TOKENS or call.size.tokens <= REACH_OF_FEW * entry.size.tokens
        return reaches and entry.grad == bool(call.case.grad)

    by_options = defaultdict(list)
    for each in found.timed:
        if speaks(each.entry):
            by_options[_options(each.entry.kind)].append(each)
    changes = {key: len({word.partition("=")[0] for word in key ^ _options(call.kind)}) for key in by_options}
    fewest = min(changes.values(), default=0)
    return sorted((min(by_options[key], key=gap) for key, count in changes.items() if count == fewest), key=gap)


def _expected(call: Position, evidence: Finding, scaling: float) -> tuple[Timing, float]:
    """The timing, and its cost."""
    assert evidence.steady is not None
    timing = scaled(evidence.steady, scaling)
    if (
        evidence.entry.grad
        and evidence.entry.impl != REFERENCE
        and evidence.steady.busy_us not in (None, timing.host_us)
    ):
        timing = timing._replace(host_us=timing.host_us * PYTHON_BACKWARD_MARGIN)
    return timing, max(cost_us(timing, call.size.tokens, evidence.entry.grad), 1e-9)


def _footprint(timing: Timing) -> int:
    """What a layer holds for its backward is still there while every later layer peaks, so it counts again."""
    return 1 + (timing.peak_bytes or 0) + (timing.held_bytes or 0)


def _scaling(call: Position, timed: Finding) -> float:
    return min(max(call.size.elements / max(timed.entry.size.elements, 1), 1 / FURTHEST_SCALING), FURTHEST_SCALING)


def _against_reference(call: Position, candidate: Candidate, timed: Finding, baseline: Findings) -> Candidate:
    """Both are taken where the candidate was timed, so that candidates timed at different sizes compare fairly."""

    def gap(each: Finding) -> tuple[bool, float, bool, bool]:
        apart = call.between(each.entry, timed.entry) + _kind_gap(each.entry.kind, timed.entry.kind)
        return each.entry.environment != timed.entry.environment, apart, bool(each.stale), each.shipped != timed.shipped

    beside = [each for each in baseline.timed if each.entry.grad == timed.entry.grad]
    scaling = _scaling(call, timed)
    timing, cost = _expected(call, timed, scaling)
    if beside:
        reference = min(beside, key=gap)
        scaling *= max(timed.entry.size.elements, 1) / max(reference.entry.size.elements, 1)
        its_timing, unit = _expected(call, reference, scaling)
    elif baseline.out_of_memory:
        its_timing, unit = _OUT_OF_MEMORY, _OUT_OF_MEMORY.host_us
    else:
        return replace(candidate, objection="passed, but the reference is not timed", unmeasured=True)
    weighed = None not in (timing.peak_bytes, its_timing.peak_bytes)
    memory = _footprint(timing) / _footprint(its_timing) if weighed else 1.0
    return replace(candidate, timed_by=timed, cost=cost / unit, memory=memory, expected=timing, unit_us=unit)


def assess(
    evidence_of: Lookup, impl: Implementation, call: Position, device: torch.device, deterministic: bool
) -> Candidate:
    """Leaves out the implementation's limits and cautions, which may depend on the exact length."""
    if refusal := impl.machine_refusal(device):
        return Candidate(impl, refusal.reason)
    return assess_on(evidence_of, impl, call, environment_of(device), deterministic)


def assess_on(
    evidence_of: Lookup, impl: Implementation, call: Position, place: Environment, deterministic: bool
) -> Candidate:
    """For a machine that has its library, which need not be this one."""
    if impl.name == REFERENCE:
        timed = next(iter(_timings(call, evidence_of(REFERENCE), place)[0]), None)
        timing, unit = _expected(call, timed, _scaling(call, timed)) if timed else (None, 1.0)
        return Candidate(impl, timed_by=timed, cost=1.0, expected=timing, unit_us=unit)
    if reason := impl.withheld():
        return Candidate(impl, reason)
    evidence = evidence_of(impl.name)
    admission = admit(evidence, call.case, place, deterministic)
    if admission.proof is None:
        return Candidate(impl, admission.objection, admission.unmeasured, failed=bool(admission.failure))
    return _priced(Candidate(impl, admitted_by=admission.proof), evidence, call, place)


def if_it_passed(evidence_of: Lookup, candidate: Candidate, call: Position, place: Environment) -> Candidate:
    """As it would rank after a check here. One that lacks more than that, or was never timed, stays out."""
    # No short check speaks for offsets past 32 bits.
    if not candidate.unmeasured or candidate.admitted_by or call.size.huge:
        return candidate
    return _priced(Candidate(candidate.impl), evidence_of(candidate.impl.name), call, place)


def _timings(call: Position, evidence: Evidence, place: Environment) -> tuple[list[Finding], Environment]:
    """This architecture's, or else another's; and which that is."""
    found = ((_nearest_timings(call, evidence.on(each)), each) for each in (place, *evidence.elsewhere(place)))
    return next((each for each in found if each[0]), ([], place))


def _priced(candidate: Candidate, evidence: Evidence, call: Position, place: Environment) -> Candidate:
    timings, timed_on = _timings(call, evidence, place)
    if not timings and evidence.spec.emulates and not candidate.impl.compiles_reference:
        return replace(candidate, cost=0.0)
    if not timings:
        return replace(candidate, objection="passed, but is not timed near this size", unmeasured=True)
    baseline = evidence.baseline.on(timed_on)
    # An option that slows the reference does so in any company.
    return min((_against_reference(call, candidate, each, baseline) for each in timings), key=lambda each: each.cost)


def ranked(candidates: list[Candidate], criteria: Criteria) -> list[Candidate]:
    """The candidates that are in, best first. Memory decides only among those that the objective finds fast enough."""
    left = sorted((each for each in candidates if not each.objection), key=lambda each: each.cost)
    if criteria.lean:
        left = [each for each in left if not each.impl.compiles_reference]
    last = [each for each in left if each.cost == math.inf or (criteria.lean and each.impl.name == REFERENCE)]
    left, order = [each for each in left if each not in last], []
    while left:
        allowed = [each for each in left if each.cost / max(left[0].cost, 1e-30) <= criteria.objective.slowdown]
        least = min(each.memory for each in allowed)
        order.append(next(each for each in allowed if each.memory <= MEMORY_TIE * least))
        left.remove(order[-1])
    return order + last
