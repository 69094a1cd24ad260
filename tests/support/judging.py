"""Puts one implementation before the judge, at sizes that a test chooses."""

from popcorn import KERNELS
from popcorn.declare.plan import check_cases, dims_for, usual_case
from popcorn.declare.samples import draw
from popcorn.measure.judge import judge


def small_case(name, dims=None, dtype="bfloat16", grad=True, tokens=6, **changes):
    """`dims` overrides the first check case's. `changes` sets options, and marks optional tensors present with True."""
    spec = KERNELS[name].spec
    fixed = spec.fixed_dims(check_cases(spec, "cuda")[0].case.dims)
    return usual_case(spec, dims_for(spec, tokens, fixed | (dims or {})), dtype, grad, changes)


def verdict_on(name, backend, case, device, thorough=False):
    op = KERNELS[name]
    impl = op.subject.named(backend)
    assert impl.limit_refusals(case) == []
    return judge(op.spec, impl.load(), case, draw(op.spec, case, device), device, thorough)


def assert_passes(name, backend, case, device, thorough=False):
    verdict = verdict_on(name, backend, case, device, thorough)
    assert verdict.status == "pass", f"{name}[{backend}]{case}: {verdict.status}: {verdict.reason}"
