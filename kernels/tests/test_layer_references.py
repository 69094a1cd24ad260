"""The references of activations, fused norms, matrix products and their losses, against something independent."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from popcorn import ArgumentError
from popcorn import kernels as ops

pytestmark = pytest.mark.filterwarnings("ignore::popcorn.UnvalidatedWarning")
generator = torch.Generator().manual_seed(0)


def values(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=generator)


x, g, scale, shift, weight, bias = values(5, 12), values(5, 12), values(12), values(12), values(7, 12), values(7)


def logistic(z):
    return 1 / (1 + (-z).exp())


def tanh_gelu(z):
    return z / 2 * (1 + (math.sqrt(2 / math.pi) * (z + 0.044715 * z**3)).tanh())


def normed(norm, eps):
    centred = x - x.mean(-1, keepdim=True) if norm == "layer" else x
    return centred / (centred.square().mean(-1, keepdim=True) + eps).sqrt() * scale + shift


def test_activations():
    assert_close(ops.sigmoid(x), logistic(x))
    assert_close(ops.swish(x), x * logistic(x))
    assert_close(ops.log_sigmoid(x, 16.0), logistic(x).log() / 16)
    assert_close(ops.sqrelu(x), x**2 * (x > 0))
    assert_close(ops.gelu(x), x * torch.special.ndtr(x))
    assert_close(ops.gelu(x, "tanh"), tanh_gelu(x))
    assert_close(ops.bias_gelu(x, shift), tanh_gelu(x + shift))


@pytest.mark.parametrize("groups", [1, 3, 12])
def test_group_norms(groups):
    expected = F.group_norm(x, groups, scale, shift, 0.1)
    assert_close(ops.group_norm(x, scale, shift, groups, 0.1), expected)
    assert_close(ops.group_norm_linear(x, scale, shift, weight, bias, groups, 0.1), expected @ weight.T + bias)


@pytest.mark.parametrize("groups", [5, 0, -3])
def test_groups_must_divide_the_channels(groups):
    with pytest.raises(ArgumentError, match="num_groups"):
        ops.group_norm(x, scale, num_groups=groups)


def test_l2_norm():
    assert_close(ops.l2_norm(x, 0.0), F.normalize(x))
    assert_close(ops.l2_norm(torch.tensor([1.0, 2.0]), 4.0), torch.tensor([1 / 3, 2 / 3]))


def test_layer_norm_gated():
    assert_close(ops.layer_norm_gated(x, g, scale, shift), normed("layer", 1e-6) * g * logistic(g))
    assert_close(ops.layer_norm_gated(x, g, scale, shift, "sigmoid", 0.1), normed("layer", 0.1) * logistic(g))


@pytest.mark.parametrize("norm", ["layer", "rms"])
def test_norms_before_a_linear_layer(norm):
    y, parameters = normed(norm, 0.1), (scale, shift, weight, bias, 0.1)
    assert_close(getattr(ops, f"{norm}_norm_linear")(x, *parameters), y @ weight.T + bias)
    assert_close(getattr(ops, f"{norm}_norm_swish_linear")(x, g, *parameters), (y * g * logistic(g)) @ weight.T + bias)


def test_products():
    product = torch.einsum("ri,ci->rc", x, weight)
    for activation, expected in {
        "": product,
        "relu": product.clamp_min(0),
        "leaky_relu": product.maximum(0.01 * product),
        "sigmoid": logistic(product),
        "tanh": 2 * logistic(2 * product) - 1,
    }.items():
        assert_close(ops.matmul(x, weight.T, activation), expected)
    assert_close(ops.addmm(g[:, :7], x, weight.T, 0.5, -2.0), 0.5 * product - 2 * g[:, :7])
    assert_close(ops.swiglu_linear(x, g, weight, bias), (x * logistic(x) * g) @ weight.T + bias)


def test_float32_weights_leave_the_activations_dtype_alone():
    half, master = x.bfloat16(), weight.float()
    results = ops.matmul(half, master.T), ops.bit_linear(half, master), ops.rms_norm_linear(half, scale, None, master)
    assert {result.dtype for result in results} == {torch.bfloat16}


def test_channel_mixing_token_by_token_and_in_pieces():
    tokens, first, mix, key, value = values(2, 4, 12), values(2, 12), logistic(scale), weight.T, values(7, 12)
    previous, steps = first, []
    for token in tokens.unbind(1):
        steps.append((token.lerp(previous, mix) @ key).clamp_min(0) ** 2 @ value)
        previous = token
    state, pieces = first, []
    for piece in tokens.split([3, 0, 1], 1):
        output, state = ops.rwkv7_channel_mixing(piece, state, mix, key, value)
        pieces.append(output)
    assert_close((torch.cat(pieces, 1), state), (torch.stack(steps, 1), tokens[:, -1]))


def test_linear_kl_div():
    teacher, head = values(5, 9), values(7, 9)
    target, student = (torch.distributions.Categorical(logits=z) for z in (teacher @ head.T, x @ weight.T))
    assert_close(ops.linear_kl_div(x, teacher, weight, head), torch.distributions.kl_divergence(target, student).mean())


@pytest.mark.parametrize("mask_dtype", [torch.bool, torch.int64, torch.float32])
def test_grpo_has_the_policy_gradient_and_ignores_padding(mask_dtype):
    logits, ids, advantages = values(2, 4, 6).requires_grad_(), torch.tensor([[9, 1, 5, 0], [9, 2, 2, 3]]), values(2)
    reference, kept = values(2, 3) - 2, torch.tensor([[True, True, False], [True, False, False]])
    loss = ops.grpo(logits, reference.where(kept, 1e4), ids, advantages, 0.3, kept.to(mask_dtype))
    logp = -F.cross_entropy(logits[:, :-1].transpose(1, 2), ids[:, 1:], reduction="none")
    ratio = (reference - logp).exp()
    penalty = 0.3 * (ratio - ratio.log() - 1)
    assert_close(loss, (penalty - advantages[:, None]) * kept)
    surrogate = (penalty - advantages[:, None] * logp) * kept
    assert_close(*(torch.autograd.grad(each.sum(), logits) for each in (loss, surrogate)))
