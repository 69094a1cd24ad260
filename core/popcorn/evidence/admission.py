"""Whether an implementation may run a case. Dispatch, `explain`, the matrix, the explorer and the loop all ask here."""

from collections.abc import Iterator
from typing import NamedTuple

from popcorn.declare.case import Case
from popcorn.declare.short_case import short_case
from popcorn.declare.spec import OpSpec
from popcorn.evidence.cache import Entry
from popcorn.evidence.environment import Environment
from popcorn.evidence.findings import Evidence, Finding, Findings
from popcorn.evidence.position import Position
from popcorn.evidence.record import GRADIENT_OF, scrub


class Admission(NamedTuple):
    """Admitted unless there is an `objection`. With both that and a `proof`, the objection is a caution.

    `failure` is the record that stands against it. An `unmeasured` objection is one that measuring could lift.
    """

    objection: str = ""
    proof: Finding | None = None
    failure: Finding | None = None
    unmeasured: bool = False


def admit(evidence: Evidence, case: Case, environment: Environment, deterministic: bool = False) -> Admission:
    """With `deterministic`, it must also have been seen to give the same bits on each run."""
    if evidence.baseline is evidence:
        return Admission()
    call, found = Position(evidence.spec, case), evidence.on(environment)
    if blocking := _blocking(call, found):
        return Admission(_describe(blocking[0]), failure=blocking[0], unmeasured=all(each.stale for each in blocking))
    covering = [each for each in found.passes.get(call.kind, ()) if each.entry.thorough and call.covered_by(each.entry)]
    if lack := next(_lacks(call, found, covering), None):
        return Admission(lack, unmeasured=True)
    if not found.timed and evidence.elsewhere(environment):
        # All that is known here comes from checks on first use, which are few.
        if untried := [each for each, there in _untried(evidence, call, environment) if _blocks(each, call, there)]:
            where = f"{untried[0].entry.environment.arch} ({_size(untried[0].entry)})"
            return Admission(f"{untried[0].entry.status} on {where}, which is not tried here", unmeasured=True)
        if not (covering := _at_own_widths(evidence.spec, case, covering)):
            return Admission("no pass at these widths", unmeasured=True)
    if reason := _outgrown(call, found, evidence.baseline.on(environment)):
        return Admission(reason)
    if deterministic and any(each.entry.grad <= bool(case.grad) for each in found.unrepeatable):
        return Admission("was seen to give other bits from run to run")
    if deterministic and not any(each.entry.repeats for each in found.passes[call.kind]):
        return Admission("has not been seen to repeat bit for bit", unmeasured=True)
    proof = min(covering, key=lambda each: (each.remoteness, call.distance(each.entry)))
    return Admission(evidence.caution(case) or "", proof)


def failures_to_try(evidence: Evidence, case: Case, environment: Environment) -> list[Entry]:
    """Those of earlier code that block this call, and those of other architectures that concern it."""
    call = Position(evidence.spec, case)
    earlier = [each.entry for each in _blocking(call, evidence.on(environment)) if each.stale]
    return [*earlier, *(each.entry for each, _ in _untried(evidence, call, environment))]


def _blocking(call: Position, found: Findings) -> list[Finding]:
    return [each for each in found.failures if _blocks(each, call, found)]


def _untried(evidence: Evidence, call: Position, environment: Environment) -> Iterator[tuple[Finding, Findings]]:
    here = evidence.on(environment)
    for there in map(evidence.on, evidence.elsewhere(environment)):
        for failure in there.failures:
            entry = failure.entry
            if (entry.breach or _concerns(entry, call)) and not here.has(entry.kind, entry.dims, entry.thorough):
                yield failure, there


def _at_own_widths(spec: OpSpec, case: Case, passes: list[Finding]) -> list[Finding]:
    widths = [spec.fixed_dims(each.dims) for each in (case, short_case(spec, case)) if each]
    return [each for each in passes if spec.fixed_dims(each.entry.dims) in widths]


def _blocks(failure: Finding, call: Position, found: Findings) -> bool:
    """A breach blocks every call. Another failure blocks those that no pass of their own kind is nearer to."""
    entry = failure.entry
    if entry.breach or not _concerns(entry, call):
        return entry.breach
    # A plain pass does not try the hazard on which a thorough check failed.
    passes = [each for each in found.passes.get(call.kind, ()) if each.entry.thorough >= entry.thorough]
    rivals = [each.entry for each in passes if each.remoteness <= failure.remoteness]
    if entry.kind != call.kind:
        if any(each.dims == entry.dims for each in rivals):
            return False
        if call.kind not in found.passes:
            return entry.dims == call.case.dims
        # It speaks against this kind only around its own size, so a pass from elsewhere still counts at others.
        rivals = [each.entry for each in passes]
    reach = call.verdict_distance(entry)
    return not any(call.verdict_distance(each) < reach and _is_long_enough(each, entry, call) for each in rivals)


def _concerns(failure: Entry, call: Position) -> bool:
    """A wrong output counts in every mode, dtype and option, and a wrong gradient in all that have gradients."""
    if failure.kind == call.kind:
        return True
    return failure.status == "fail" and (bool(call.case.grad) or GRADIENT_OF not in failure.reason)


def _is_long_enough(passed: Entry, failure: Entry, call: Position) -> bool:
    """A failure with no hazard is one of size, and may begin anywhere past a pass. 32-bit offsets have a known line."""
    if failure.thorough or failure.size.huge:
        return True
    lengths = ((passed.dims.get(name, 1), failure.dims.get(name, 1), call.case.dims[name]) for name in call.lengths)
    return all(good >= min(bad, wanted) for good, bad, wanted in lengths)


def _describe(failure: Finding) -> str:
    entry = failure.entry
    since = f" (since then {failure.stale}: `popcorn fill --stale` tries it again)" if failure.stale else ""
    if entry.breach:
        return f"breaks the op's contract: {scrub(entry.reason)}{since}"
    return f"{entry.status} at the nearest case ({_size(entry)}): {scrub(entry.reason)}{since}"


def _lacks(call: Position, found: Findings, covering: list[Finding]) -> Iterator[str]:
    of_kind = [each.entry for each in found.passes.get(call.kind, ())]
    if not covering:
        expired = (each.stale for each in found.all if each.stale and (each.entry.kind == call.kind or not found.fresh))
        yield from (f"its evidence is stale: {reason}" for reason in expired)
        if not any(entry.thorough for entry in of_kind):
            yield "no pass for these dtypes, options and grad mode" if found.passes else "no evidence"
        yield f"no pass at a width of this class ({call.size.shape_class})"
    if call.size.huge and not any(entry.size.huge for entry in of_kind):
        yield "no pass at over 2^31 elements"


def _outgrown(call: Position, found: Findings, baseline: Findings) -> str | None:
    """What ran out of memory where the reference did not is kept to the sizes at which it passed."""

    def passes(findings: list[Finding]) -> list[Entry]:
        return [each.entry for each in findings if each.entry.status == "pass" and each.entry.grad == grad]

    grad = bool(call.case.grad)
    for entry in (each.entry for each in found.out_of_memory if each.entry.grad == grad):
        largest = max((passed.size.elements for passed in passes(found.fresh)), default=0)
        reference_fits = any(passed.dims == entry.dims for passed in passes(baseline.all))
        if reference_fits and largest < min(entry.size.elements, call.size.elements):
            return f"ran out of memory where the reference did not ({_size(entry)})"
    return None


def _size(entry: Entry) -> str:
    return Case(entry.dims, {}, {}).size_label()
