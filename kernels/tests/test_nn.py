import pytest
import torch
import torch.nn.functional as F

import popcorn
from popcorn import nn

pytestmark = pytest.mark.filterwarnings("ignore::popcorn.UnvalidatedWarning")


def results(layer, forward, x, *rest):
    y = forward(x := x.clone().requires_grad_(), *rest)
    upstream = torch.linspace(-1, 2, y.numel()).view(y.shape).to(y.dtype)
    return y, *torch.autograd.grad(y, [x, *layer.parameters()], upstream)


@pytest.mark.parametrize("shape", [8, (3, 8)])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("RMSNorm", {}),
        ("RMSNorm", {"eps": 0.5, "elementwise_affine": False}),
        ("LayerNorm", {}),
        ("LayerNorm", {"bias": False}),
        ("LayerNorm", {"elementwise_affine": False}),
    ],
)
@pytest.mark.parametrize("scale", [1.0, 1e-4])
def test_a_norm_stands_in_for_torchs(name, options, shape, scale):
    torch.manual_seed(0)
    theirs, ours = (getattr(home, name)(shape, **options, dtype=torch.float64) for home in (torch.nn, nn))
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(2, 3, 8, dtype=torch.float64) * scale
    with popcorn.trace(quiet=True) as trace:
        torch.testing.assert_close(results(ours, ours, x), results(theirs, theirs, x))
    assert len(trace.cases) == 1
    with pytest.raises(popcorn.ArgumentError):
        ours(x.mT)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_default_epsilon_is_torchs(dtype):
    x = torch.full((1, 8), 1e-4, dtype=dtype)
    torch.testing.assert_close(nn.RMSNorm(8, dtype=dtype)(x), torch.nn.RMSNorm(8, dtype=dtype)(x))


def test_the_mlp():
    mlp, x = nn.SwiGLUMLP(8, 12, bias=True), torch.randn(2, 3, 8)
    expected = results(mlp, lambda x: mlp.down_proj(F.silu(mlp.gate_proj(x)) * mlp.up_proj(x)), x)
    torch.testing.assert_close(results(mlp, mlp, x), expected)


@pytest.mark.parametrize(
    ("reduction", "compiled"),
    [
        *((reduction, False) for reduction in ("mean", "sum", "none")),
        ("mean", True),
        *(pytest.param(reduction, True, marks=pytest.mark.slow) for reduction in ("sum", "none")),
    ],
)
def test_the_loss(reduction, compiled):
    torch.manual_seed(0)
    torch.compiler.reset()
    options = {"reduction": reduction, "ignore_index": 1, "label_smoothing": 0.1}
    loss = nn.LinearCrossEntropyLoss(8, 5, bias=True, **options)
    ours = torch.compile(loss, fullgraph=True, dynamic=True, backend="aot_eager") if compiled else loss
    for rows in (3, 19):
        x, labels = torch.randn(2, rows, 8), torch.randint(5, (2, rows))
        expected = results(loss, lambda x, labels: F.cross_entropy(loss.linear(x).mT, labels, **options), x, labels)
        torch.testing.assert_close(results(loss, ours, x, labels), expected)


@pytest.mark.parametrize("ignored", [slice(0), slice(7), slice(None)])
def test_past_the_limit_of_evidence_each_half_is_dispatched(ignored, monkeypatch):
    monkeypatch.setattr("popcorn.nn.loss.HUGE", 30)
    loss, x, labels = nn.LinearCrossEntropyLoss(8, 5), torch.randn(11, 8), torch.randint(5, (11,))
    labels[ignored] = -100
    expected = results(loss, lambda x, labels: F.cross_entropy(loss.linear(x), labels), x, labels)
    with popcorn.trace(quiet=True) as trace:
        torch.testing.assert_close(results(loss, loss, x, labels), expected, equal_nan=True)
    assert [item.case.dims["..."] for item in trace.cases] == [11, 5, 6]


def test_a_sum_over_no_labels_is_zero_and_wrong_labels_are_named():
    loss, x = nn.LinearCrossEntropyLoss(8, 5, reduction="sum"), torch.randn(4, 8)
    assert all(not found.any() for found in results(loss, loss, x, torch.full((4,), -100)))
    assert loss(x[:0], torch.zeros(0, dtype=torch.long)) == 0
    with pytest.raises(popcorn.ArgumentError, match="'labels'"):
        loss(x, torch.zeros(3, dtype=torch.long))


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("name", ["weight", "bias"])
def test_a_parameter_that_is_overwritten_before_the_backward_is_refused_as_in_torch(name, reduction):
    loss = nn.LinearCrossEntropyLoss(8, 5, bias=True, reduction=reduction)
    value = loss(torch.randn(4, 8, requires_grad=True), torch.arange(4)).sum()
    torch.nn.init.normal_(getattr(loss.linear, name))
    with pytest.raises(RuntimeError, match=r"modified (by an )?inplace"):
        value.backward()
