"""Ranks an op's implementations for one call, from evidence alone."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from popcorn.declare.case import Case
from popcorn.declare.spec import OpSpec
from popcorn.dispatch.implementation import Implementation
from popcorn.dispatch.ledger import Evidence, Ledger
from popcorn.dispatch.objective import Aim
from popcorn.dispatch.on_request import withheld
from popcorn.dispatch.subject import size_of
from popcorn.evidence.cache import Entry
from popcorn.evidence.cost import cost_us, scaled
from popcorn.evidence.environment import environment_of
from popcorn.evidence.record import FAILURES, REFERENCE, Timing
from popcorn.measure.faults import scrub

MEMORY_TIE = 1.01
# A backward in Python varies far more on the host than torch's own, so a narrow win on host time is not trusted.
PYTHON_BACKWARD_MARGIN = 1.25
FURTHEST_SCALING = 4.0
OTHER_SHAPE_CLASS, OTHER_ENVIRONMENT, OTHER_OPTION, OTHER_PRECISION = 2.0, 0.25, 0.3, 1.0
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
    admitted_by: Evidence | None = None
    timed_by: Evidence | None = None
    cost: float = math.inf
    memory: float = 1.0
    failed: bool = False
    expected: Timing | None = None
    unit_us: float = 1.0


class Call:
    """A case as a point among the measured ones."""

    def __init__(self, spec: OpSpec, case: Case) -> None:
        self.case, self.kind, self.size = case, spec.kind(case), size_of(spec, case)
        self._fixed = list(spec.fixed_dims(case.dims))

    def distance(self, entry: Entry) -> float:
        return _gap(self.case.dims, self.size.tokens, entry, self._fixed)

    def between(self, one: Entry, other: Entry) -> float:
        return _gap(one.dims, one.size.tokens, other, self._fixed)

    def verdict_distance(self, entry: Entry) -> float:
        """For passes and failures, where a shape of another class says little however near its size."""
        differences = (entry.size.shape_class != self.size.shape_class) + (entry.size.huge != self.size.huge)
        return self.distance(entry) + OTHER_SHAPE_CLASS * differences + 1e-6 * (entry.dims != self.case.dims)

    def covered_by(self, entry: Entry) -> bool:
        """An odd width exercises every ragged path, so it also covers an even width that is not a multiple of 8."""
        mine, theirs = self.size.shape_class.split(), entry.size.shape_class.split()
        pairs = zip(mine, theirs, strict=False)
        return len(mine) == len(theirs) and all(have in (want, want.replace("even", "odd")) for want, have in pairs)


def _gap(dims: Mapping[str, int], tokens: int, entry: Entry, fixed: list[str]) -> float:
    pairs = [(tokens, entry.size.tokens), *((dims.get(name, 1), entry.dims.get(name, 1)) for name in fixed)]
    return sum(abs(math.log(max(one, 1) / max(other, 1))) for one, other in pairs)


def _kind_gap(kind: str, other: str) -> float:
    """Timings may be borrowed from other dtypes and options. Passes never are."""
    if kind == other:
        return 0.0
    mine, theirs = kind.split(), other.split()
    precision = mine[0].endswith("16") != theirs[0].endswith("16")
    return OTHER_OPTION * len(set(mine) ^ set(theirs)) + OTHER_PRECISION * precision


def recorded_failure(call: Call, evidence: list[Evidence]) -> str | None:
    """A breach blocks every call. Another failure blocks those that no pass is nearer to."""
    passes = [each for each in evidence if each.entry.status == "pass"]
    for failure in evidence:
        entry = failure.entry
        if entry.status not in FAILURES or not (entry.breach or entry.kind == call.kind):
            continue
        # A plain pass does not try the hazard on which a thorough check failed.
        rivals = [each for each in passes if each.entry.kind == entry.kind and each.entry.thorough >= entry.thorough]
        if any(each.entry.dims == entry.dims and each.precedence < failure.precedence for each in rivals):
            continue
        if entry.breach:
            return f"breaks the op's contract: {scrub(entry.reason)}"
        reach = call.verdict_distance(entry)
        if not any(
            each.remoteness <= failure.remoteness and call.verdict_distance(each.entry) < reach for each in rivals
        ):
            where = Case(entry.dims, {}, {}).size_label()
            return f"{entry.status} at the nearest case ({where}): {scrub(entry.reason)}"
    return None


def admitting_pass(call: Call, evidence: list[Evidence]) -> tuple[Evidence | None, str]:
    passes = [each for each in evidence if each.entry.status == "pass"]
    of_kind = [each for each in passes if each.entry.kind == call.kind]
    if not any(each.entry.thorough for each in of_kind):
        return None, "no pass for these dtypes, options and grad mode" if passes else "no evidence"
    covering = [each for each in of_kind if each.entry.thorough and call.covered_by(each.entry)]
    if not covering:
        return None, f"no pass at a width of this class ({call.size.shape_class})"
    if call.size.huge and not any(each.entry.size.huge for each in of_kind):
        return None, "no pass at over 2^31 elements"
    return min(covering, key=lambda each: (each.remoteness, call.distance(each.entry))), ""


def _outgrown(call: Call, evidence: list[Evidence], baseline: list[Evidence]) -> str | None:
    """What ran out of memory where the reference did not is kept to the sizes at which it passed."""

    def entries(found: list[Evidence], status: str) -> list[Entry]:
        return [each.entry for each in found if each.entry.status == status and each.entry.grad == bool(call.case.grad)]

    for entry in entries(evidence, "oom"):
        largest = max((passed.size.elements for passed in entries(evidence, "pass")), default=0)
        reference_fits = any(passed.dims == entry.dims for passed in entries(baseline, "pass"))
        if reference_fits and largest < min(entry.size.elements, call.size.elements):
            return f"ran out of memory where the reference did not ({Case(entry.dims, {}, {}).size_label()})"
    return None


def _nearest_timing(call: Call, evidence: list[Evidence]) -> Evidence | None:
    def gap(each: Evidence) -> tuple[float, bool]:
        borrowed = _kind_gap(call.kind, each.entry.kind) + OTHER_ENVIRONMENT * each.remoteness
        return call.distance(each.entry) + borrowed, each.shipped

    grad = bool(call.case.grad)
    return min((each for each in evidence if each.entry.timing and each.entry.grad == grad), key=gap, default=None)


def _expected(call: Call, evidence: Evidence, scaling: float) -> tuple[Timing, float]:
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


def _scaling(call: Call, timed: Evidence) -> float:
    return min(max(call.size.elements / max(timed.entry.size.elements, 1), 1 / FURTHEST_SCALING), FURTHEST_SCALING)


def _against_reference(call: Call, candidate: Candidate, timed: Evidence, baseline: list[Evidence]) -> Candidate:
    """Both are taken where the candidate was timed, so that candidates timed at different sizes compare fairly."""

    def gap(each: Evidence) -> tuple[bool, float, bool]:
        apart = call.between(each.entry, timed.entry) + _kind_gap(each.entry.kind, timed.entry.kind)
        return each.entry.environment != timed.entry.environment, apart, each.shipped != timed.shipped

    beside = [each for each in baseline if each.entry.timing and each.entry.grad == timed.entry.grad]
    scaling = _scaling(call, timed)
    timing, cost = _expected(call, timed, scaling)
    if beside:
        reference = min(beside, key=gap)
        scaling *= max(timed.entry.size.elements, 1) / max(reference.entry.size.elements, 1)
        its_timing, unit = _expected(call, reference, scaling)
    elif any(each.entry.status == "oom" for each in baseline):
        its_timing, unit = _OUT_OF_MEMORY, _OUT_OF_MEMORY.host_us
    else:
        return replace(candidate, objection="passed, but the reference is not timed", unmeasured=True)
    weighed = None not in (timing.peak_bytes, its_timing.peak_bytes)
    memory = _footprint(timing) / _footprint(its_timing) if weighed else 1.0
    return replace(candidate, timed_by=timed, cost=cost / unit, memory=memory, expected=timing, unit_us=unit)


def assess(ledger: Ledger, impl: Implementation, call: Call, device: torch.device) -> Candidate:
    """Leaves out the implementation's limits, which may depend on the exact length."""
    place = environment_of(device)
    baseline = ledger.fresh(REFERENCE, place)
    if impl.name == REFERENCE:
        timed = _nearest_timing(call, baseline)
        timing, unit = _expected(call, timed, _scaling(call, timed)) if timed else (None, 1.0)
        return Candidate(impl, timed_by=timed, cost=1.0, expected=timing, unit_us=unit)
    if refusal := impl.machine_refusal(device):
        return Candidate(impl, refusal.reason)
    if reason := withheld(impl):
        return Candidate(impl, reason)
    evidence = ledger.fresh(impl.name, place)
    if failure := recorded_failure(call, evidence):
        return Candidate(impl, failure, failed=True)
    admitted_by, lack = admitting_pass(call, evidence)
    if admitted_by is None:
        stale = None if evidence else ledger.stale(impl.name, place)
        return Candidate(impl, f"its evidence is stale: {stale}" if stale else lack, unmeasured=True)
    if reason := _outgrown(call, evidence, baseline):
        return Candidate(impl, reason)
    candidate = Candidate(impl, admitted_by=admitted_by)
    if (timed := _nearest_timing(call, evidence)) is None:
        return replace(candidate, objection="passed, but is not timed", unmeasured=True)
    return _against_reference(call, candidate, timed, baseline)


def ranked(candidates: list[Candidate], aim: Aim) -> list[Candidate]:
    """The candidates that are in, best first. Memory decides only among those that the objective finds fast enough."""
    left = sorted((each for each in candidates if not each.objection), key=lambda each: each.cost)
    if aim.lean:
        left = [each for each in left if not each.impl.compiles_reference]
    last = [each for each in left if each.cost == math.inf or (aim.lean and each.impl.name == REFERENCE)]
    left, order = [each for each in left if each not in last], []
    while left:
        allowed = [each for each in left if each.cost / max(left[0].cost, 1e-30) <= aim.objective.slowdown]
        least = min(each.memory for each in allowed)
        order.append(next(each for each in allowed if each.memory <= MEMORY_TIE * least))
        left.remove(order[-1])
    return order + last
