"""What must hold for every op, present and future, before any kernel is judged against it."""

import inspect

import pytest
import torch
from judging import small_case

from popcorn import KERNELS
from popcorn.declare.plan import plan
from popcorn.declare.samples import draw
from popcorn.declare.shapes import shape_of
from popcorn.measure.judge import judge
from popcorn.measure.trial import as_outputs, gaps_in
from popcorn.workload.items import checked

CPU = torch.device("cpu")
pytestmark = [
    pytest.mark.parametrize("name", KERNELS),
    pytest.mark.filterwarnings("ignore::popcorn.UnvalidatedWarning"),
]


def form_of(result):
    return isinstance(result, tuple), gaps_in(result), [(each.shape, each.dtype) for each in as_outputs(result)]


def small_variants(spec, dtype, grad):
    """A case for each planned choice of options and optional tensors."""
    cases = [item.case for item in plan(spec, "cuda") if item.thorough]
    settings = [case.options | {p.name: p.name in case.dtypes for p in spec.tensors if p.optional} for case in cases]
    for setting in {repr(setting): setting for setting in settings}.values():
        yield small_case(spec.name, None, dtype, grad, tokens=18, **setting)


def test_it_has_a_formula_a_summary_and_real_models_sizes(name):
    op = KERNELS[name]
    assert op.spec.formula and op.__doc__ and op.spec.sizes.models and op.spec.returns
    assert list(inspect.signature(op).parameters)[:-3] == list(op.spec.signature.parameters)


def test_every_planned_case_is_a_valid_call_and_a_models_call_is_covered(name):
    spec = KERNELS[name].spec
    planned = plan(spec, "cuda")
    assert all(list(checked(spec, item.case).dims.items()) == list(item.case.dims.items()) for item in planned)
    first = [item for item in planned if item.tier == 0]
    assert first[0].thorough and first[0].case.dtype_label() in ("bf16", "")
    assert any(item.timed and not item.thorough for item in first)
    checked_classes = {spec.shape_class(item.case.dims) for item in planned if item.thorough}
    for model_class in {spec.shape_class(item.case.dims) for item in planned if item.timed}:
        assert {model_class, model_class.replace("even", "odd")} & checked_classes


def test_results_are_finite_and_as_declared_with_every_option(name):
    op = KERNELS[name]
    spec = op.spec
    for case in small_variants(spec, "bfloat16", grad=False):
        arguments = draw(spec, case, CPU)
        result = op(**arguments)
        assert not any(output.isnan().any() for output in as_outputs(result)), case
        weightless = {key: value.to("meta") if torch.is_tensor(value) else value for key, value in arguments.items()}
        assert form_of(spec.results_like(weightless)) == form_of(result), case
        for output, pattern in zip(as_outputs(result), spec.returns, strict=False):
            if output.dim() and all(axis.needs() <= set(case.dims) for axis in pattern):
                assert output.shape == shape_of(pattern, case.dims) or any(axis.variadic for axis in pattern), case
        if not spec.follows_autocast:
            with torch.autocast("cpu"):
                torch.testing.assert_close(op(**arguments), result, rtol=0, atol=0)


def test_the_judge_tells_the_reference_from_one_that_is_a_fifth_off(name):
    spec = KERNELS[name].spec
    case = small_case(name, tokens=18)

    def off(*arguments):
        result = spec.reference(*arguments)
        first = as_outputs(result)[0]
        wrong = first * 1.2 if first.is_floating_point() else first + 1
        return (wrong, *result[1:]) if isinstance(result, tuple) else wrong

    right, wrong = (judge(spec, each, case, draw(spec, case, CPU), CPU, False) for each in (spec.reference, off))
    assert (right.status, right.reason, wrong.status) == ("pass", "", "fail")
