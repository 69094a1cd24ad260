"""BitNet's linear layers: their maths, and that the judge can tell right rounding from wrong."""

import pytest
import torch
import torch.nn.functional as F
from judging import small_case
from torch.testing import assert_close

from popcorn import KERNELS
from popcorn.declare.samples import draw
from popcorn.kernels import bit_linear, rms_norm_linear_quant
from popcorn.measure.judge import judge

pytestmark = pytest.mark.filterwarnings("ignore::popcorn.UnvalidatedWarning")
CPU = torch.device("cpu")


def half_up(values):
    return (values + 0.5).floor()


def kernel(centred, activations=half_up, weights=half_up, levels=127):
    """The same maths in another order, as a kernel would have it."""

    def call(x, norm_weight, norm_bias, linear_weight, linear_bias, eps):
        y, w = x.float(), linear_weight.float()
        y = y - y.mean(-1, keepdim=True) if centred else y
        y = y / (y.square().mean(-1, keepdim=True) + eps).sqrt() * norm_weight + norm_bias
        up, w_up = levels / y.abs().amax(-1, keepdim=True).clamp_min(1e-5), 1 / w.abs().mean()
        y = y + (activations(y * up) / up - y).detach()
        w = w + (weights(w * w_up).clamp(-1, 1) / w_up - w).detach()
        return F.linear(y.to(x.dtype), w.to(x.dtype), linear_bias)

    return call


def status_of(norm, function, dtype, tokens=39, thorough=False):
    spec = KERNELS[f"{norm}_norm_linear_quant"].spec
    case = small_case(spec.name, dtype=dtype, tokens=tokens)
    return judge(spec, function, case, draw(spec, case, CPU), CPU, thorough).status


def test_a_worked_example_and_its_straight_through_gradients():
    x = torch.tensor([[7.0, -1.0]], dtype=torch.float64)
    weight = torch.tensor([[2.0, -0.7], [0.4, 0.9]], dtype=torch.float64, requires_grad=True)
    shift = torch.zeros(2, dtype=torch.float64, requires_grad=True)
    # The norm is (1.4, -0.2), or 127 and -18.14 steps. The weights' mean magnitude is 1: ((1, -1), (0, 1)).
    rounded = torch.tensor([127, -18], dtype=torch.float64) * 1.4 / 127
    y = bit_linear(x, weight, norm_bias=shift)
    assert_close(y[0], torch.stack((rounded[0] - rounded[1], rounded[1])))
    assert_close(rms_norm_linear_quant(x, torch.ones_like(shift), None, weight, eps=1e-8), y)
    y.sum().backward()
    assert_close(weight.grad, rounded.expand(2, 2))
    assert shift.grad.tolist() == pytest.approx([1, 0])


@pytest.mark.parametrize("norm", ["layer", "rms"])
def test_the_judge_accepts_other_arithmetic_in_float32(norm):
    assert status_of(norm, kernel(norm == "layer"), "float32", thorough=True) == "pass"
    assert status_of(norm, kernel(norm == "layer"), "float32", tokens=2115) == "pass"


@pytest.mark.parametrize(
    "fault",
    [
        {},
        {"activations": torch.clone},
        {"activations": torch.trunc},
        {"levels": 128},
        {"weights": torch.clone},
        {"weights": lambda w: (w * 1.02).round()},
    ],
    ids=["none", "activations not rounded", "truncated", "128 levels", "weights not rounded", "threshold 2% low"],
)
def test_the_judge_rejects_wrong_rounding_even_in_bfloat16(fault):
    assert status_of("rms", kernel(False, **fault), "bfloat16") == ("fail" if fault else "pass")
