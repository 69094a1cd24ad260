"""Each reference against something independent of it."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import popcorn
from popcorn import kernels as ops
from popcorn.declare.plan import check_cases
from popcorn.declare.samples import draw
from popcorn.measure.trial import as_outputs

pytestmark = pytest.mark.filterwarnings("ignore::popcorn.UnvalidatedWarning")
generator = torch.Generator().manual_seed(0)
NORMS_AND_GATES = ("rms_norm", "add_rms_norm", "layer_norm", "rms_norm_gated", "swiglu", "geglu")
LOSSES = ("cross_entropy", "linear_cross_entropy", "selective_log_softmax")


def values(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=generator)


x, other, weight, bias = values(2, 3, 10), values(2, 3, 10), values(10), values(10)
labels = torch.tensor([[1, -100, 9], [0, 4, 4]])


def normed(x, eps):
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt()


def test_norms():
    assert_close(ops.rms_norm(x, weight, bias, 0.1), normed(x, 0.1) * weight + bias)
    assert_close(ops.layer_norm(x, weight, bias, 0.1), normed(x - x.mean(-1, keepdim=True), 0.1) * weight + bias)
    assert_close(ops.add_rms_norm(x, other, weight, 0.1, 1.0), (normed(x + other, 0.1) * (1 + weight), x + other))
    for activation, gate in [("swish", other / (1 + (-other).exp())), ("sigmoid", 1 / (1 + (-other).exp()))]:
        assert_close(ops.rms_norm_gated(x, other, weight, bias, activation), (normed(x, 1e-6) * weight + bias) * gate)


def test_activations():
    assert_close(ops.swiglu(x, other), x / (1 + (-x).exp()) * other)
    assert_close(ops.geglu(x, other), x / 2 * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh()) * other)
    assert_close(ops.softmax(x), x.exp() / x.exp().sum(-1, keepdim=True))


def test_rotations_multiply_by_a_unit_complex_number():
    q, angles = values(2, 3, 5, 8), values(5, 4)
    turned = torch.complex(q[..., :4], q[..., 4:]) * torch.polar(torch.ones_like(angles), angles)
    expected, doubled = torch.cat((turned.real, turned.imag), -1), angles.repeat(1, 1, 2)
    assert_close(ops.rope(q, q[:, :1], doubled.cos(), doubled.sin()), (expected, expected[:, :1]))
    assert_close(ops.rotary_embedding(q.transpose(1, 2), angles.cos(), angles.sin()), expected.transpose(1, 2))

    token_major = values(2, 5, 3, 10)
    pairs = torch.view_as_complex(token_major[..., :8].reshape(2, 5, 3, 4, 2)) * (1j * angles[:, None]).exp()
    expected = torch.cat((torch.view_as_real(pairs).flatten(-2), token_major[..., 8:]), -1)
    assert_close(ops.rotary_embedding(token_major, angles.cos(), angles.sin(), interleaved=True), expected)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_cross_entropy_takes_batches(reduction):
    expected = F.cross_entropy(3 * (x / 3).tanh().transpose(1, 2), labels, reduction=reduction, label_smoothing=0.2)
    assert_close(ops.cross_entropy(x, labels, label_smoothing=0.2, reduction=reduction, softcap=3.0), expected)


def test_heads():
    matrix = values(10, 10)
    assert_close(ops.linear_cross_entropy(x, matrix, labels, bias), F.cross_entropy((x @ matrix.T + bias).mT, labels))
    ids, mask = labels[:, 1:].clamp_min(0), torch.tensor([[True, False], [True, True]])
    expected = torch.distributions.Categorical(logits=x[:, :-1] / 0.5).log_prob(ids) * mask
    assert_close(ops.selective_log_softmax(x, ids, 0.5, mask), expected)


@pytest.mark.parametrize("name", [*NORMS_AND_GATES, "softmax", "rope", "rotary_embedding", *LOSSES])
@pytest.mark.parametrize("autocast", [False, True])
def test_losses_return_float32_and_the_rest_their_inputs_dtype(name, autocast):
    op = popcorn.KERNELS[name]
    case = next(item.case for item in check_cases(op.spec, "cpu") if item.case.dtype_label() == "bf16")
    with torch.autocast("cpu", enabled=autocast):
        outputs = as_outputs(op(**draw(op.spec, case, torch.device("cpu"))))
    assert {output.dtype for output in outputs} == {torch.float32 if "vocab" in op.spec.dims else torch.bfloat16}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.swiglu(x, other[:1]), r"'b': .*leading dimensions \[2, 3\], as in a, got \[1, 3, 10\]"),
        (lambda: ops.cross_entropy(x, labels.float()), "'labels': expected a tensor of int dtype, got float32"),
        (lambda: ops.cross_entropy(x, labels, reduction="avg"), "'reduction': expected one of 'mean', 'sum', 'none'"),
        (lambda: ops.cross_entropy(x, labels, label_smoothing=2.0), "'label_smoothing': .* from 0 up to 1, got 2.0"),
        (lambda: ops.cross_entropy(x, labels, softcap=0.0), "'softcap': expected None or a finite number above 0"),
        (lambda: ops.cross_entropy(x, labels, ignore_index=0.5), "'ignore_index': expected an integer"),
        (lambda: ops.rope(*[values(1, 1, 2, 3)] * 2, *[values(1, 2, 3)] * 2), "'q': expected an even head_dim"),
        (lambda: ops.selective_log_softmax(x, labels), r"'logits': .*response\+1 = 4"),
    ],
)
def test_wrong_calls(call, message):
    with pytest.raises(popcorn.ArgumentError, match=message):
        call()
