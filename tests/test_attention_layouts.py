"""cuDNN's backward reads every gradient in the first one's layout, so compiled attention must send it only one."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from popcorn.kernels import attn

pytestmark = pytest.mark.filterwarnings("ignore::popcorn.UnvalidatedWarning")


class Backwards(TorchDispatchMode):
    """The name of each attention backward that runs, and whether its gradient is dense with the heads inside."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if "scaled_dot_product" in op.__name__ and "backward" in op.__name__:
            self.seen.append((op.__name__, args[0].transpose(1, 2).is_contiguous()))
        return op(*args, **(kwargs or {}))


class HeadsFirst(torch.nn.Module):
    """Its attention gets a gradient with the tokens inside the heads."""

    def __init__(self, backend):
        super().__init__()
        self.backend = backend

    def forward(self, q, k, v, weights):
        return (weights * attn(q, k, v, True, backend=self.backend).transpose(1, 2)).sum()


def inputs(seq, width=8, **kind):
    q, k, v = (torch.randn(2, seq, 4, width, **kind).requires_grad_() for _ in range(3))
    return q, k, v, torch.randn(2, 4, seq, width, **kind)


def gradients(model, given):
    return torch.autograd.grad(model(*given), given[:3])


def traced(how, model, given):
    if how == "export":
        seq = torch.export.Dim("seq", min=2, max=1024)
        return torch.export.export(model, given, dynamic_shapes=[{1: seq}] * 3 + [{2: seq}]).module()
    torch.compiler.reset()
    return torch.compile(model, backend=how, fullgraph=True, dynamic=True)


@pytest.mark.parametrize("how", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow), "export"])
def test_a_traced_reference_sends_a_models_layout(how):
    model, given = traced(how, HeadsFirst("torch"), inputs(12)), inputs(21)
    torch.testing.assert_close(gradients(model, given), gradients(HeadsFirst("torch"), given))
    loss = model(*given)
    with Backwards() as backwards:
        loss.backward()
    assert [dense for _, dense in backwards.seen] == [True]


@pytest.mark.parametrize("how", ["aot_eager", "export"])
def test_our_triton_kernel_gives_the_same_gradients_when_traced(how, triton_device):
    example, given = (inputs(seq, dtype=torch.float16, device=triton_device) for seq in (12, 21))
    model = HeadsFirst("popcorn:triton")
    torch.testing.assert_close(gradients(traced(how, model, example), given), gradients(model, given))


@pytest.mark.parametrize("how", ["eager", "export"])
def test_a_traced_reference_keeps_its_second_order_gradient(how):
    def second_order(model):
        first = torch.autograd.grad(model(*given), given[0], create_graph=True)[0]
        return torch.autograd.grad(first.square().sum(), given[:3])

    model, given = HeadsFirst("torch"), inputs(12)
    # Of torch's kernels, only this one has a second derivative.
    with sdpa_kernel(SDPBackend.MATH):
        torch.testing.assert_close(second_order(traced(how, model, given)), second_order(model))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize(
    ("how", "backend"),
    [("aot_eager", "torch"), ("inductor", "torch"), ("export", "torch"), ("inductor", "cudnn"), (None, "inductor")],
)
def test_cudnn_gives_the_true_gradient_after_an_eager_call_has_made_its_plan(how, backend):
    given = inputs(128, 64, dtype=torch.bfloat16, device="cuda")
    truth = gradients(HeadsFirst("torch"), [tensor.double() for tensor in given])
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        loss = HeadsFirst("torch")(*given)
        with Backwards() as backwards:
            loss.backward()
        assert ["cudnn" in name for name, _ in backwards.seen] == [True]
        found = gradients(traced(how, HeadsFirst(backend), given) if how else HeadsFirst(backend), given)
    errors = [float((got - true).norm() / true.norm()) for got, true in zip(found, truth, strict=True)]
    assert max(errors) < 0.02, errors
