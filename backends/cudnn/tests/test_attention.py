"""cuDNN runs only on a GPU. Here torch's real operator gives shapes, and its CPU attention the meaning of a call."""

import pytest
import torch
import torch.nn.functional as F
from judging import assert_passes, small_case

from popcorn import KERNELS, DispatchError
from popcorn.backends.cudnn import MANIFEST, attention
from popcorn.declare.samples import draw
from popcorn.implementations.backends import install_refusal

CPU = torch.device("cpu")
SMALL = {"batch": 2, "seq": 24, "kv_seq": 24, "q_heads": 4, "kv_heads": 2, "head_dim": 8}
CUDNN = KERNELS["attn"].definition.named("cudnn")


@pytest.fixture
def approved(monkeypatch):
    monkeypatch.setattr(attention, "can_use_cudnn_attention", lambda params: True)


def run(device, **changes):
    given = draw(KERNELS["attn"].spec, small_case("attn", SMALL, **changes), CPU)
    given |= {name: given[name].to(device).requires_grad_() for name in "qkv"}
    return given, KERNELS["attn"].spec.call(CUDNN.load(), given)


def test_the_pinned_torch_is_supported_and_a_build_without_cudnn_is_named():
    assert install_refusal(MANIFEST) is None
    assert MANIFEST.needs["cuda"]() == (None if torch.version.cuda else "needs a build of torch with cuDNN")


def test_what_torch_refuses_is_an_error_and_not_another_kernel():
    with pytest.raises(DispatchError, match="torch refuses cuDNN attention"):
        run("cpu")


def test_the_real_operator_binds_the_arguments_forward_and_backward(approved):
    given, output = run("meta", causal=True, softmax_scale=0.3)
    node = output.grad_fn.next_functions[0][0]
    assert (node.name(), node._saved_is_causal, node._saved_scale) == (
        "ScaledDotProductCudnnAttentionBackward0",
        1,
        0.3,
    )
    with pytest.raises(DispatchError, match="second-order"):
        torch.autograd.grad(output, given["q"], output.detach(), create_graph=True)
    gradients = torch.autograd.grad(output, [given[name] for name in "qkv"], output.detach())
    assert [each.shape for each in (output, *gradients)] == [given[name].shape for name in "qqkv"]


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3)])
def test_the_operator_gets_every_incoming_gradient_in_a_models_layout(order, approved):
    _, output = run("meta")
    arrived = []
    output.grad_fn.next_functions[0][0].register_prehook(lambda gradients: arrived.append(gradients[0]))
    output.backward(torch.empty_permuted(output.shape, order, dtype=output.dtype, device="meta"))
    assert arrived[0].transpose(1, 2).is_contiguous()


def test_compiled_code_sends_that_layout_too(approved, monkeypatch):
    arrived = []

    def watched(q, k, v, bias, compute_log_sumexp, is_causal, scale):
        output = F.scaled_dot_product_attention(q, k, v, enable_gqa=True)
        if output.requires_grad:
            output.register_hook(arrived.append)
        return (output,)

    monkeypatch.setattr(attention, "cudnn_attention", watched)
    monkeypatch.setattr(CUDNN, "refusals", lambda case, device: [])
    given, _ = run("cpu")
    op, weights = KERNELS["attn"], torch.ones(given["q"].transpose(1, 2).shape)

    @torch.compile(backend="aot_eager", fullgraph=True)
    def loss(q, k, v):
        return (weights * op(q, k, v, backend="cudnn").transpose(1, 2)).sum()

    loss(given["q"], given["k"], given["v"]).backward()
    assert [gradient.transpose(1, 2).is_contiguous() for gradient in arrived] == [True]


@pytest.mark.parametrize(("causal", "dtype", "autocast"), [(False, "float32", "bfloat16"), (True, "bfloat16", None)])
def test_a_mask_that_starts_at_the_first_key_is_moved_to_the_last(causal, dtype, autocast, approved, monkeypatch):
    def on_the_cpu(q, k, v, bias, compute_log_sumexp, is_causal, scale):
        assert q.dtype == torch.bfloat16 and all(x.stride(-1) == 1 and x.data_ptr() % 16 == 0 for x in (q, k, v))
        return (F.scaled_dot_product_attention(q, k, v, bias, is_causal=is_causal, scale=scale, enable_gqa=True),)

    monkeypatch.setattr(attention, "cudnn_attention", on_the_cpu)
    case = small_case("attn", SMALL, dtype, causal=causal, softmax_scale=0.3)._replace(autocast=autocast)
    assert_passes("attn", "cudnn", case, CPU, thorough=True)


@pytest.mark.parametrize(("seq", "causal", "taken"), [(1, True, 1), (12, True, 1), (11, True, 0), (11, False, 1)])
def test_it_refuses_a_call_that_would_be_mostly_padding(seq, causal, taken):
    assert (CUDNN.limit_refusals(small_case("attn", SMALL | {"seq": seq}, causal=causal)) == []) == taken


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_the_kernel_passes():
    case, gpu = small_case("attn", tokens=300, causal=True), torch.device("cuda", 0)
    # The reference goes first, since the two share torch's plans.
    assert_passes("attn", "torch", case, gpu)
    assert_passes("attn", "cudnn", case, gpu, thorough=True)
