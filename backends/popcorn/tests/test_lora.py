"""The adapted projections before the whole judge. The MLP, which needs Triton, is among the other kernels."""

import pytest
import torch
from judging import assert_passes, small_case

from popcorn import KERNELS, DispatchError
from popcorn.declare.plan import check_cases
from popcorn.declare.samples import draw

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


@pytest.mark.parametrize("name", ["lora_linear", "lora_qkv"])
def test_every_kind_of_call_and_every_hazard_with_float32_adapters(name):
    op = KERNELS[name]
    cases = [item.case for item in check_cases(op.spec, "cuda") if item.thorough and item.case.grad]
    for case in (case for case in cases if not op.definition.named("popcorn").limit_refusals(case)):
        as_peft_has_it = list(case.dtypes.values())[:3] == ["bfloat16", "bfloat16", "float32"] and not case.autocast
        assert_passes(name, "popcorn", case, DEVICE, thorough=as_peft_has_it)


def half_with_float32_adapter():
    x, weight = torch.full((64, 8), 64.0, device=DEVICE).half(), torch.zeros(8, 8, device=DEVICE).half()
    return x, weight, *(torch.full((8, 8), 0.25, device=DEVICE, requires_grad=True) for _ in range(2))


def test_an_adapters_gradient_does_not_overflow_under_float16_autocast():
    x, weight, a, b = half_with_float32_adapter()
    with torch.autocast(DEVICE.type, torch.float16):
        y = KERNELS["lora_linear"](x, weight, a, b, backend="popcorn")
    y.backward(torch.full_like(y, 16))
    # Each of 64 tokens adds 16 * 2 * 64, and float16 ends at 65,504.
    assert a.grad.unique().tolist() == b.grad.unique().tolist() == [2**17]


def test_float32_adapters_are_not_rounded_to_float16_without_autocast():
    with pytest.raises(DispatchError, match="only under autocast"):
        KERNELS["lora_linear"](*half_with_float32_adapter(), backend="popcorn")


def test_a_backward_under_autocast_keeps_the_forwards_precision():
    op = KERNELS["lora_linear"]
    given = draw(op.spec, small_case("lora_linear", dtype="float32"), DEVICE)
    leaves = [given[name].requires_grad_() for name in ("x", "a", "b")]
    expected, loss = torch.autograd.grad(op.reference(**given).sum(), leaves), op(**given, backend="popcorn").sum()
    with torch.autocast(DEVICE.type, torch.bfloat16):
        torch.testing.assert_close(torch.autograd.grad(loss, leaves), expected, rtol=1e-4, atol=1e-4)
