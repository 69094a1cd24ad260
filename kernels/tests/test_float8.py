"""Float8's references against a second statement of the recipe, and the judge against kernels with one fault each."""

import functools

import pytest
import torch
import torch.nn.functional as F
from judging import small_case

from popcorn import KERNELS, UnvalidatedWarning
from popcorn.declare.samples import draw
from popcorn.kernels import _float8, _float8_copies, float8_linear, float8_norm
from popcorn.kernels._float8 import E4M3, E5M2, Rows
from popcorn.measure.judge import judge

CPU = torch.device("cpu")
SMALL = {"float8_linear": {"hidden": 144, "out_features": 16}, "float8_mlp": {"hidden": 48, "intermediate": 400}}


class Kernel:
    """The recipe with no float8 dtype, and with at most one fault. `noise` stands for a tensor core's accumulator."""

    def __init__(self, fault=None, noise=0.0):
        self.fault, self.noise, self.earlier = fault, noise, {}

    def rounded(self, values, gradient):
        bits, least, most = (3, -16, 57344) if gradient else (4, -9, 448)
        bits += gradient and self.fault == "gradients in e4m3"
        step = 2.0 ** (torch.frexp(values).exponent - bits).clamp_min(least)
        to_whole = {"truncation": torch.trunc, "no rounding": torch.clone}.get(self.fault, torch.round)
        return (to_whole(values / step) * step).clamp(-most, most)

    def quantised(self, tensor, role):
        rows = tensor.flatten(0, -2).float() if tensor.dim() > 1 else tensor[None].float()
        largest = rows.abs().amax(1, keepdim=True)
        if self.fault == "one scale for all rows" and len(rows):
            largest = largest.max()
        scales = 2.0 ** (largest.log2().floor() - (14 if role == "dy" else 7))
        scales = scales if self.fault == "zeros have no scale" else scales.clamp_min(2.0**-126)
        if self.fault == f"a stale scale for {role}":
            key = role, scales.shape
            scales, self.earlier[key] = self.earlier.get(key, scales), scales
        if self.fault == "a fixed scale" and role == "x":
            scales = scales.clamp_max(4)
        scales = scales / 4 if self.fault == f"{role} saturates" else scales
        scales = scales * 1.05 if self.fault == "a scale that is no power of two" else scales
        values = self.rounded(rows / scales, role == "dy")
        values = values * scales * (1.05 if self.fault == f"the scale of {role} is 5% too large" else 1)
        return self.earlier.setdefault(values.shape, values) if self.fault == f"a stale {role}" else values

    def product(self, left, right, name):
        if self.fault == f"a dropped term in {name}":
            left, right = left[:, :-1], right[:-1]
        exact = left @ right
        # Equal sums err alike.
        return (exact * (1 + self.noise * (4321 * torch.frexp(exact).mantissa).sin())).bfloat16()

    def float8_linear(self, x, weight, bias=None):
        return _Linear.apply(x, weight, self)

    def float8_mlp(self, x, gate_weight, up_weight, down_weight, gate):
        both = self.float8_linear(x, torch.cat((gate_weight, up_weight)))
        return _Down.apply(both, down_weight, self)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, kernel):
        ctx.kernel, ctx.shape, ctx.rows = (
            kernel,
            x.shape,
            (kernel.quantised(x, "x"), kernel.quantised(weight, "weight")),
        )
        return kernel.product(ctx.rows[0], ctx.rows[1].T, "y").view(*x.shape[:-1], len(weight)).clone()

    @staticmethod
    def backward(ctx, upstream):
        (x, weight), kernel, dy = ctx.rows, ctx.kernel, ctx.kernel.quantised(upstream, "dy")
        return kernel.product(dy, weight, "dx").view(ctx.shape), kernel.product(dy.T, x, "dweight"), None


class _Down(torch.autograd.Function):
    @staticmethod
    def forward(ctx, both, weight, kernel):
        a, b = both.float().chunk(2, -1)
        ctx.kernel, ctx.shape = kernel, both.shape
        ctx.rows = kernel.quantised(both, "the gate's inputs"), kernel.quantised(weight, "weight")
        hidden = kernel.quantised(F.silu(a) * b, "the gate")
        return kernel.product(hidden, ctx.rows[1].T, "y").view(*both.shape[:-1], len(weight)).clone()

    @staticmethod
    def backward(ctx, upstream):
        (both, weight), kernel, dy = ctx.rows, ctx.kernel, ctx.kernel.quantised(upstream, "dy")
        (a, b), dhidden = both.chunk(2, 1), kernel.product(dy, weight, "dx").float()
        slope = a.sigmoid() + (kernel.fault != "a dropped term in the slope") * F.silu(a) * (1 - a.sigmoid())
        dboth = torch.cat((dhidden * b * slope, dhidden * F.silu(a)), 1).view(ctx.shape)
        return dboth, kernel.product(dy.T, kernel.quantised(F.silu(a) * b, "the gate"), "dweight"), None


def verdict_on(name, function, thorough=True, dims=None, **changes):
    spec, case = KERNELS[name].spec, small_case(name, dims or SMALL[name], tokens=39, **changes)
    return judge(spec, function, case, draw(spec, case, CPU), CPU, thorough)


@pytest.mark.parametrize("name", SMALL)
def test_the_judge_accepts_another_statement_of_the_recipe_with_a_noisy_accumulator(name):
    verdict = verdict_on(name, getattr(Kernel(noise=1e-3), name))
    assert verdict.status == "pass", verdict.reason


# Each with the trial that must find it, where only one is meant to.
ANYWHERE = {
    **{f"the scale of {role} is 5% too large": "" for role in ("x", "weight", "dy")},
    **{f"a dropped term in {product}": "" for product in ("y", "dx", "dweight")},
    **{f"{role} saturates": "" for role in ("x", "weight", "dy")},
    "truncation": "",
    "no rounding": "",
    "gradients in e4m3": "",
    "a scale that is no power of two": "",
    "a stale scale for x": "",
    "a stale scale for dy": "",
    "a stale weight": "",
    "zeros have no scale": "",
    "a fixed scale": "one huge outlier in x",
    "one scale for all rows": "one huge outlier in x, which meets only zeros",
}
IN_THE_GATE = ("the scale of the gate is 5% too large", "the scale of the gate's inputs is 5% too large")
IN_THE_GATE += ("the gate saturates", "a stale scale for the gate", "a dropped term in the slope")


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        *(("float8_linear", each) for each in ANYWHERE),
        *(("float8_mlp", each) for each in IN_THE_GATE),
        *(pytest.param("float8_mlp", each, marks=pytest.mark.slow) for each in ANYWHERE),
    ],
)
def test_the_judge_rejects(name, fault):
    verdict = verdict_on(name, getattr(Kernel(fault), name))
    assert verdict.status == "fail" and verdict.reason.startswith(ANYWHERE.get(fault, "")), verdict.reason


@pytest.mark.parametrize("fault", [None, "the output", "the gradient", "one bit"])
def test_the_judge_holds_a_norms_float8_copies_to_every_bit(fault):
    def with_copy(tensor, format, place):
        values, scales = _float8.as_operand(tensor.detach(), format)
        values = values.to(format.dtype)
        values.view(torch.uint8)[-1, -1] ^= fault == "one bit"
        _float8_copies.attach(tensor, Rows(values, scales * (1.05 if fault == place else 1)))
        return tensor

    def norm(x, *rest):
        x.register_hook(lambda gradient: with_copy(gradient.clone(), E5M2, "the gradient"))
        y, total = float8_norm.reference(x, *rest)
        return with_copy(y, E4M3, "the output"), total

    verdict = verdict_on("float8_norm", norm, False, {"hidden": 48})
    assert (verdict.status, "float8 copy" in verdict.reason) == (("fail", True) if fault else ("pass", False))


def results(function, *tensors):
    leaves = [each.detach().requires_grad_() for each in tensors]
    y = function(*leaves)
    upstream = torch.randn(y.shape, generator=torch.Generator().manual_seed(0)).to(y.dtype)
    return y, *torch.autograd.grad(y, leaves, upstream)


@pytest.mark.parametrize(
    ("gate", "activation"), [("swiglu", F.silu), ("geglu", functools.partial(F.gelu, approximate="tanh"))]
)
def test_an_mlp_is_within_float8s_rounding_of_a_plain_one_and_has_no_bias(gate, activation):
    op = KERNELS["float8_mlp"]
    *tensors, _ = draw(op.spec, small_case(op.name, SMALL[op.name], "float32", tokens=256), CPU).values()
    plain = results(lambda x, gate, up, down: (activation(x @ gate.T) * (x @ up.T)) @ down.T, *tensors)
    for found, true in zip(results(functools.partial(op.reference, gate=gate), *tensors), plain, strict=True):
        assert 0.03 < (found - true).norm() / true.norm() < 0.12
        assert abs((found * true).sum() / true.square().sum() - 1) < 0.015


def test_an_infinity_spoils_its_row_and_is_not_rounded_away():
    x, weight = torch.ones(3, 16), torch.ones(16, 16)
    x[1, 2] = torch.inf
    y, _, dweight = results(float8_linear.reference, x, weight)
    assert y.isnan().all(1).tolist() == y.isnan().any(1).tolist() == [False, True, False] and dweight.isnan().all()


def test_a_copy_is_dropped_once_its_tensor_is_written_to():
    x = torch.randn(2, 16)
    _float8_copies.attach(x, rows := Rows(x.to(E4M3.dtype), torch.ones(2, 1)))
    assert _float8_copies.attached(x, E4M3) is rows and _float8_copies.attached(x, E5M2) is None
    x[0].mul_(2)
    assert _float8_copies.attached(x, E4M3) is None


@pytest.mark.filterwarnings("error")
def test_a_kernel_that_has_passed_needs_no_timing_to_beat_the_emulation():
    x, weight = torch.randn(8, 32).bfloat16(), torch.randn(16, 32).bfloat16()
    float8_linear.register("mine")(lambda x, weight, bias: Kernel().float8_linear(x, weight))
    with pytest.warns(UnvalidatedWarning, match="no evidence"):
        float8_linear(x, weight)
    assert float8_linear.explain(x, weight).backend == "torch"
    float8_linear.validate(x, weight, backend="mine")
    explained = float8_linear.explain(x, weight)
    assert explained.backend == "mine" and "only emulates" in str(explained) and not explained.notes
    assert float8_linear.explain_compiled(x, weight).backend == "mine"
