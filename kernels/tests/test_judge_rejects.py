import re

import pytest
import torch
from impostors import WRONG
from jaxtyping import Float
from torch import Tensor

import popcorn
from popcorn.declare.plan import check_cases, dims_for, usual_case
from popcorn.declare.samples import draw
from popcorn.measure import probe
from popcorn.measure.judge import judge

CPU = torch.device("cpu")


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_implementation_fails_for_the_right_reason(name):
    op, function, finding, breach = WRONG[name]
    spec = popcorn.KERNELS[op].spec
    verdicts = (
        judge(spec, function, item.case, draw(spec, item.case, CPU), CPU, True) for item in check_cases(spec, "cpu")
    )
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


@pytest.mark.parametrize("name", popcorn.KERNELS)
def test_a_case_too_large_for_float64_is_judged_on_a_sample_that_includes_its_last_rows(name, monkeypatch):
    monkeypatch.setattr(probe, "WHOLE_LIMIT", 1000)
    monkeypatch.setattr(probe, "SAMPLE_ELEMENTS", 1000)
    spec = popcorn.KERNELS[name].spec
    fixed = spec.fixed_dims(check_cases(spec, "cpu")[0].case.dims)
    # At 1,024 the last label would be an ignored one, whose row no loss reads.
    case = usual_case(spec, dims_for(spec, 1025, fixed), "float32", grad=True)
    axis = [axis.name for axis in spec.tensors[0].pattern].index(spec.rows)

    def wraps_around(first, *rest):
        return spec.reference(
            first.index_select(axis, torch.arange(first.shape[axis]) % (first.shape[axis] - 1)), *rest
        )

    assert probe.Probe(spec, case, CPU).index is not None
    verdicts = [judge(spec, f, case, draw(spec, case, CPU), CPU, False).status for f in (spec.reference, wraps_around)]
    assert verdicts == ["pass", "fail"]
