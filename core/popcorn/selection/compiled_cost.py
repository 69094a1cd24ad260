"""Prices an op's candidates for compiled code, where the reference is inlined and anything else is a custom op."""

import math
from collections.abc import Callable
from dataclasses import replace

from popcorn.declare.spec import OpSpec
from popcorn.evidence.cost import cost_us
from popcorn.evidence.position import Position
from popcorn.evidence.record import REFERENCE
from popcorn.selection.candidates import Candidate

# The host's time to cross a custom op.
BOUNDARY_US = 30.0
# What is left of an inlined op's own time once it shares its reads and writes with its neighbours.
FUSED_SHARE = 0.9
# Inductor fuses the making of a table into its reader, and so computes each entry again for every element.
TABLE_SHARE = 3.5


def for_compiled_code(
    call: Position, eager: list[Candidate], forward_of: Callable[[Candidate], Candidate], spec: OpSpec
) -> list[Candidate]:
    """`forward_of` assesses a candidate for the same call with no gradient."""
    reference = next(each for each in eager if each.impl.name == REFERENCE)
    compiled = next((each for each in eager if each.impl.compiles_reference), None)
    if spec.empty_results is None:
        share = TABLE_SHARE if spec.reads_tables else 1.0 if spec.sizes.scratch else FUSED_SHARE
        inlined = _inlined(compiled if compiled and not compiled.objection else reference, share)
    else:
        timed = reference.expected is not None and forward_of(reference).expected is not None
        inlined = _called(call, reference, forward_of) if timed else reference
    priced = [replace(inlined, impl=reference.impl, cost=math.inf if compiled and compiled.failed else inlined.cost)]
    for each in eager:
        if each is compiled:
            priced.append(Candidate(each.impl, each.objection if each.failed else "is what the inlined reference runs"))
        elif each is not reference:
            priced.append(each if each.objection else _called(call, each, forward_of))
    return priced


def _inlined(candidate: Candidate, share: float) -> Candidate:
    if (timing := candidate.expected) is None:
        return candidate
    own = timing.host_us if timing.busy_us is None else timing.busy_us
    return replace(candidate, cost=own * share / candidate.unit_us)


def _called(call: Position, candidate: Candidate, forward_of: Callable[[Candidate], Candidate]) -> Candidate:
    grad = bool(call.case.grad)
    passes = [(candidate, 1 + grad)]
    if grad and not candidate.impl.has_split:
        # Its backward reruns its forward.
        if (forward := forward_of(candidate)).objection:
            return replace(forward, objection=f"its forward alone: {forward.objection}")
        passes.append((forward, 0))
    total = 0.0
    for each, crossings in passes:
        if each.expected is None:
            # It needs no timing to beat a reference that emulates.
            return replace(candidate, cost=0.0)
        timing = each.expected._replace(host_us=each.expected.host_us + crossings * BOUNDARY_US)
        total += cost_us(timing, call.size.tokens, grad)
    return replace(candidate, cost=total / candidate.unit_us)
