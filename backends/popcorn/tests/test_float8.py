"""The float8 kernels against the reference and the judge: in Triton's interpreter, or on a GPU that has float8."""

import ctypes

import pytest
import torch
from judging import assert_passes, small_case

from popcorn import KERNELS
from popcorn.declare.plan import check_cases, dims_for
from popcorn.declare.samples import draw
from popcorn.kernels import _float8, _float8_weights
from popcorn.kernels._float8 import E4M3, E5M2
from popcorn.measure.trial import as_outputs, random_like

BACKEND = "popcorn:triton"
OPS = ("float8_linear", "float8_qkv", "float8_mlp", "float8_norm")
# Two of the interpreter's blocks, the second of them partly full.
WIDE = {"hidden": 32, "intermediate": 528}


@pytest.fixture
def device(triton_device):
    if refusal := KERNELS["float8_linear"].definition.named(BACKEND).machine_refusal(triton_device):
        pytest.skip(refusal.reason)
    return triton_device


@pytest.mark.parametrize("format", [E4M3, E5M2], ids=["e4m3", "e5m2"])
def test_every_bfloat16_is_rounded_as_torch_rounds_it(format, device):
    from popcorn.backends.popcorn.float8 import operands

    # Each row spans 32 powers of two, so it reaches the subnormals. Two hold the NaNs.
    values = torch.arange(-(2**15), 2**15, device=device).short().view(torch.bfloat16).view(16, 4096)
    found, true = operands.quantised([values], format), _float8.as_operand(values, format)
    torch.testing.assert_close(
        (found.scales, found.restored()), (true.scales, true.restored()), rtol=0, atol=0, equal_nan=True
    )
    finite = found._make(each[:7] for each in found)
    largest, _ = operands.token_scales(finite.scales, torch.ones_like(finite.scales))
    moved = operands.columns(finite, format, None, largest).float()
    assert (
        torch.equal(moved[:, :7].T, _float8.rounded(finite.restored() / largest[0], format)) and not moved[:, 7:].any()
    )


def results(function, given, trainable):
    given = {
        name: each.detach().requires_grad_(name in trainable) if torch.is_tensor(each) else each
        for name, each in given.items()
    }
    outputs = as_outputs(function(**given))
    upstream = [1e4 * random_like(each, place) for place, each in enumerate(outputs)]
    return [*outputs, *torch.autograd.grad(outputs, [given[name] for name in trainable], upstream)]


@pytest.mark.parametrize(
    ("name", "tokens", "changes", "trainable"),
    [
        ("float8_linear", 1, {"bias": True}, None),
        ("float8_qkv", 17, {}, None),
        ("float8_qkv", 3, {}, ("k_weight",)),
        ("float8_mlp", 131, {}, None),
        ("float8_mlp", 3, {"gate": "geglu"}, ("x", "up_weight")),
        ("float8_mlp", 3, {}, ("down_weight",)),
    ],
)
def test_results_are_the_references_but_for_the_order_of_sums(name, tokens, changes, trainable, device):
    """Closer than the judge asks. The tokens' sizes lie far apart, and one of them is zeros, as padding may be."""
    dims = {"hidden": 32, "intermediate": 48} if trainable else WIDE
    op, case = KERNELS[name], small_case(name, dims if name == "float8_mlp" else None, tokens=tokens, **changes)
    given = draw(op.spec, case, device)
    given["x"] *= 2.0 ** (torch.arange(tokens, device=device)[:, None] % 9 - 6)
    given["x"][1:2] = 0
    found, expected = (results(each, given, trainable or case.grad) for each in (op[BACKEND], op.reference))
    # A tensor core's sums keep fewer bits, which moves some of the gate's values across a rounding's edge.
    tolerance = 0.002 if device.type == "cpu" else 0.06 if name == "float8_mlp" else 0.006
    for one, true in zip(found, expected, strict=True):
        assert (one - true).float().norm() <= tolerance * true.float().norm()


@pytest.mark.parametrize("residual", [True, False])
def test_a_norm_and_its_copies_pass(residual, device):
    assert_passes("float8_norm", BACKEND, small_case("float8_norm", residual=residual), device)


@pytest.fixture
def launches(device, monkeypatch):
    """The arguments of each launch of the two quantisers."""
    from popcorn.backends.popcorn.float8.operand_kernels import quantise, quantise_changed

    def watched(kernel):
        seen, launch = [], kernel.launch
        monkeypatch.setattr(kernel, "launch", lambda *given: (seen.append(given[2:]), launch(*given)))
        return seen

    return watched(quantise), watched(quantise_changed)


def test_layers_take_the_copies_that_a_norm_hands_over_and_keep_only_float8(device, launches):
    x, first, second = (torch.randn(n, 32, device=device).bfloat16().requires_grad_() for n in (5, 32, 32))
    linear, norm, saved = KERNELS["float8_linear"][BACKEND], KERNELS["float8_norm"][BACKEND], []
    for weight in (first, second):
        _float8_weights.keep(weight)
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        y, total = norm(linear(x, first), x.detach(), x.new_ones(32))
        (linear(y, second) + total).sum().backward()
    # Left to round are the first input and the last gradient, and each weight once.
    assert [len(each) for each in launches] == [2, 2]
    assert [each.dtype for each in saved if each.shape == x.shape] == [E4M3.dtype, torch.bfloat16, E4M3.dtype]


def write_unseen(weight, address):
    """As a GPU's kernels for lists of tensors do: no count goes up, and nothing asks for the address."""
    if weight.is_cuda:
        torch._foreach_mul_([weight.data], 3)
    else:
        ctypes.memset(address, 0x3F, weight.nbytes)


class UnseenStep(torch.optim.SGD):
    """Its gradient is zero at the start of each row."""

    def step(self, address):
        (weight,) = self.param_groups[0]["params"]
        if weight.is_cuda:
            torch._foreach_add_([weight.data], [weight.grad])
        else:
            ctypes.memset(address + weight.nbytes - 2, 0x7E, 2)


CHANGES = {
    "a fused optimiser": lambda weight, address: torch.optim.AdamW([weight], lr=1, fused=True).step(),
    "an optimiser that torch cannot see write": lambda weight, address: UnseenStep([weight]).step(address),
    "a write that torch cannot see": write_unseen,
    "a write to a list": lambda weight, address: torch._foreach_add_([weight.detach()], [weight.grad]),
    "one element through .data": lambda weight, address: weight.data[3, 25].add_(9),
    "a new .data": lambda weight, address: setattr(weight, "data", weight.data * 2),
    "another view as .data": lambda weight, address: setattr(weight, "data", weight.data.T),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_weight_is_quantised_again_only_after_a_change(change, device):
    from popcorn.backends.popcorn.float8.operands import weight_rows

    weight = torch.nn.Parameter(torch.randn(32, 32, device=device).bfloat16())
    weight.grad, address = torch.ones_like(weight).triu(16), weight.data_ptr()
    _float8_weights.keep(weight)
    # Only quantising again would mend this.
    weight_rows(weight).scales.zero_()
    assert (weight @ weight).isfinite().all() and not weight_rows(weight).scales.any()
    CHANGES[change](weight, address)
    _float8_weights.keep(weight)
    assert torch.equal(weight_rows(weight).restored(), _float8.as_operand(weight, E4M3).restored())


def test_no_copy_is_kept_unasked_or_of_memory_that_others_write_to():
    parts, shared = torch.randn(2, 4, 4), torch.from_numpy(torch.randn(4, 4).numpy())
    for weight in (parts[0], shared):
        _float8_weights.keep(weight)
    assert [_float8_weights.kept(each, None) for each in (parts[0], shared, torch.randn(4, 4))] == [None] * 3


def test_an_older_gpu_is_refused_for_these_kernels_alone(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 6))
    gpu = torch.device("cuda", 0)
    assert KERNELS["float8_mlp"].definition.named(BACKEND).machine_refusal(gpu).reason == "needs compute capability 8.9"
    assert KERNELS["swiglu"].definition.named("popcorn").machine_refusal(gpu) is None


@pytest.mark.slow
@pytest.mark.parametrize("name", OPS)
def test_every_hazard_and_every_kind_of_call(name, device):
    spec, impl = KERNELS[name].spec, KERNELS[name].definition.named(BACKEND)
    cases = [item.case for item in check_cases(spec, "cuda") if item.thorough and not impl.limit_refusals(item.case)]
    for case in cases:
        short = case._replace(dims=dims_for(spec, 6, spec.fixed_dims(case.dims)))
        assert_passes(name, BACKEND, case if device.type == "cuda" else short, device, thorough=case is cases[1])
