import pytest
import torch
from controls import CORRECT

from popcorn import KERNELS
from popcorn.declare.plan import check_cases
from popcorn.declare.samples import draw
from popcorn.measure.judge import judge

CPU = torch.device("cpu")
# Float64 is slow on a CPU, so larger cases get no hazards.
MOST_ELEMENTS = 2**16


@pytest.mark.parametrize("name", CORRECT)
def test_a_correct_implementation_that_rounds_differently_passes(name):
    op, function = CORRECT[name]
    spec = KERNELS[op].spec
    cases = [item.case for item in check_cases(spec, "cpu")]
    verdicts = [
        judge(spec, function, case, draw(spec, case, CPU), CPU, max(spec.element_counts(case)) <= MOST_ELEMENTS)
        for case in cases
    ]
    assert (
        len(cases) > 20
        and [f"{c}: {v.reason}" for c, v in zip(cases, verdicts, strict=True) if v.status != "pass"] == []
    )
