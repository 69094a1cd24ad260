import re

import pytest
import torch
from impostors import WRONG
from jaxtyping import Float
from judging import small_case
from torch import Tensor

import popcorn
from popcorn.declare.plan import check_cases
from popcorn.declare.samples import draw
from popcorn.declare.shapes import place_of
from popcorn.measure import probe
from popcorn.measure.judge import judge

CPU = torch.device("cpu")


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_implementation_fails_for_the_right_reason(name):
    op, function, finding, breach = WRONG[name]
    spec = popcorn.KERNELS[op].spec
    cases = [item.case for item in check_cases(spec, "cpu") if item.thorough]
    verdicts = (judge(spec, function, case, draw(spec, case, CPU), CPU, True) for case in cases)
    verdict = next(verdict for verdict in verdicts if verdict.status != "pass")
    assert verdict.status in ("fail", "crash") and re.search(finding, verdict.reason), verdict.reason
    assert verdict.breach == breach


def test_an_output_that_aliases_an_input_is_a_breach_and_the_callers_tensor_is_safe():
    @popcorn.register_kernel()
    def duplicate(x: Float[Tensor, "... hidden"]):
        return x.clone()

    duplicate.register("view")(lambda x: x.view_as(x))
    duplicate.register("vandal")(lambda x: (x.clone(), x.zero_())[0])
    x = torch.ones(4, 8)
    assert "shares memory with x" in duplicate.validate(x, backend="view")[0].reason
    assert duplicate.validate(x, backend="vandal")[0].breach and x.all()


def test_no_slack_lets_zeros_pass():
    @popcorn.register_kernel(slack=(1e9, "a test"))
    def tiny(x: Float[Tensor, "... hidden"]):
        return x * 1e-20

    tiny.register("zeros")(lambda x: x * 0)
    assert tiny.validate(torch.randn(4, 8), backend="zeros")[0].status == "fail"


@pytest.mark.parametrize("name", [name for name, op in popcorn.KERNELS.items() if op.spec.rows])
def test_a_case_too_large_for_float64_is_judged_on_a_sample_that_includes_its_last_rows(name, monkeypatch):
    monkeypatch.setattr(probe, "WHOLE_LIMIT", 1)
    monkeypatch.setattr(probe, "SAMPLE_ELEMENTS", 1)
    spec = popcorn.KERNELS[name].spec
    case = small_case(name, {spec.rows: 11}, "float32", tokens=18)
    sliced = next(param for param in spec.tensors if place_of(param.pattern, spec.rows) is not None)
    position, axis = spec.positional.index(sliced.name), place_of(sliced.pattern, spec.rows)

    def wraps_around(*arguments):
        rows = arguments[position].shape[axis]
        wrapped = arguments[position].index_select(axis, torch.arange(rows) % (rows - 1))
        return spec.reference(*arguments[:position], wrapped, *arguments[position + 1 :])

    assert (probe.Probe(spec, case, CPU).index is None) == ("states" in case.dims)
    right, wrong = (judge(spec, f, case, draw(spec, case, CPU), CPU, False) for f in (spec.reference, wraps_around))
    assert (right.status, right.reason, wrong.status) == ("pass", "", "fail")
