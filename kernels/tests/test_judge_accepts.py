import pytest
from impostors import CORRECT

from popcorn import KERNELS


@pytest.mark.parametrize("name", CORRECT)
def test_a_correct_implementation_that_rounds_differently_passes(name):
    op, function = CORRECT[name]
    KERNELS[op].register(name)(function)
    records = KERNELS[op].validate(backend=name, device="cpu")
    assert len(records) > 20 and [record for record in records if record.status != "pass"] == []
