"""Assorted references against torch's own functions and the definitions that they shortcut."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from popcorn import KERNELS, ArgumentError

pytestmark = pytest.mark.filterwarnings("ignore::popcorn.UnvalidatedWarning")


def randn(*shape, seed=0):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("dim", [-1, 0, 1])
def test_sparsemax_meets_the_conditions_of_a_projection_onto_the_simplex(dim):
    x = randn(4, 5, 9)
    y = KERNELS["sparsemax"](x, dim)
    assert_close(y.sum(dim), torch.ones_like(y.sum(dim)))
    assert_close(y, (x - (x - y).amax(dim, keepdim=True)).relu())
    assert (y == 0).any() and torch.autograd.gradcheck(KERNELS["sparsemax"], (x[:2, :2].clone().requires_grad_(), dim))


def test_dyt_is_linear_near_zero_and_saturates():
    x, gamma, beta = torch.tensor([1e-4, 50.0, -50.0]), torch.tensor([4e4, 2.0, 3.0]), torch.ones(3)
    assert_close(KERNELS["dyt"](x, torch.tensor([0.5]), gamma, beta), torch.tensor([3.0, 3.0, -2.0]))


def test_poly_norm_mixes_the_rms_norms_of_three_powers():
    x, weight, bias = randn(4, 9), randn(3, seed=1), randn(seed=2)
    powers = torch.stack([F.rms_norm(x**power, (9,), eps=0.1) for power in (3, 2, 1)], -1)
    assert_close(KERNELS["poly_norm"](x, weight, bias, 0.1), powers @ weight + bias)


@pytest.mark.parametrize("width", [1, 2, 12, 16])
def test_hadamard_transform_multiplies_by_sylvesters_matrix(width):
    x = randn(2, 3, width)
    matrix = torch.tensor([[(-1.0) ** (i & j).bit_count() for j in range(width)] for i in range(width)]).double()
    assert_close(KERNELS["hadamard_transform"](x, 0.25), 0.25 * x @ matrix)


def test_int8_int2_matmul_is_the_integer_product():
    a, b = (randn(5, 300) * 90).clamp(-128, 127).to(torch.int8), randn(300, 7, seed=1).round().clamp(-1, 1)
    assert torch.equal(KERNELS["int8_int2_matmul"](a, b.to(torch.int8)), a.int() @ b.int())


def test_embedding_is_a_product_with_one_hot_rows():
    weight, indices = randn(6, 4), torch.tensor([[5, 0, 5]])
    assert_close(KERNELS["embedding"](weight, indices.int()), F.one_hot(indices, 6).double() @ weight)


def test_llama4_rope_is_a_complex_product():
    q, k, turns = randn(2, 5, 3, 8), randn(2, 5, 1, 8, seed=1), (1j * randn(5, 4, seed=2)).exp()
    expected = [torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (4, 2))) * turns[:, None]) for x in (q, k)]
    assert_close(KERNELS["llama4_rope"](q, k, torch.view_as_real(turns)), [x.flatten(-2) for x in expected])


def test_qwen2vl_mrope_is_rope_by_each_sections_own_angles():
    q, k, angles = randn(2, 3, 5, 12), randn(2, 1, 5, 12, seed=1), randn(3, 2, 5, 6, seed=2)
    mixed = torch.stack([angles[axis, ..., place] for place, axis in enumerate([0, 1, 1, 2, 2, 2])], -1)
    angles, mixed = angles.tile(2), mixed.tile(2)
    expected = KERNELS["rope"](q, k, mixed.cos(), mixed.sin())
    assert_close(KERNELS["qwen2vl_mrope"](q, k, angles.cos(), angles.sin(), [1, 2, 3]), expected)


@pytest.mark.parametrize(("kernel_size", "dilation", "scale"), [(7, 1, None), (3, 2, 0.3), (31, 1, None)])
def test_neighborhood_attn_is_attention_under_a_band(kernel_size, dilation, scale):
    q, k, v = (randn(2, 2, 11, 8, seed=seed) for seed in range(3))
    gaps = (torch.arange(11)[:, None] - torch.arange(11)).abs()
    band = (gaps % dilation == 0) & (gaps // dilation <= kernel_size // 2)
    expected = F.scaled_dot_product_attention(q, k, v, band, scale=scale)
    assert_close(KERNELS["neighborhood_attn"](q, k, v, kernel_size, dilation, scale), expected)


def test_multi_token_attention_is_causal_softmax_under_an_identity_kernel_and_never_looks_ahead():
    op, scores, weight = KERNELS["multi_token_attention"], randn(1, 1, 6, 6), randn(1, 1, 3, 3, seed=1)
    identity = torch.zeros_like(weight)
    identity[0, 0, 2, 1] = 1
    assert_close(op(scores, identity, padding=1), scores.exp().tril() / scores.exp().tril().sum(-1, keepdim=True))
    later = scores.clone()
    later[:, :, 4:] = 0
    assert_close(op(later, weight, padding=1)[:, :, :4], op(scores, weight, padding=1)[:, :, :4])


HEADS, TABLE = randn(1, 1, 2, 8), randn(3, 1, 2, 8)


@pytest.mark.parametrize(
    ("name", "arguments", "culprit"),
    [
        ("sparsemax", (randn(2, 3), 2), "dim"),
        ("llama4_rope", (HEADS, HEADS, randn(1, 8, 2)), "freqs"),
        ("qwen2vl_mrope", (HEADS, HEADS, TABLE, TABLE, [1, 1, 1]), "mrope_section"),
        ("qwen2vl_mrope", (HEADS, HEADS, TABLE, TABLE, 4), "mrope_section"),
        ("neighborhood_attn", (HEADS, HEADS, HEADS, 4), "kernel_size"),
        ("neighborhood_attn", (HEADS, HEADS, HEADS, 3, 0), "dilation"),
        ("multi_token_attention", (randn(1, 1, 2, 2), randn(1, 1, 3, 3)), "padding"),
        ("multi_token_attention", (randn(1, 1, 4, 4), randn(1, 1, 3, 3), None, 0, True), "sparse"),
        ("jsd", (randn(2, 3), randn(2, 3), 1.5), "beta"),
    ],
)
def test_a_wrong_call_names_its_argument(name, arguments, culprit):
    with pytest.raises(ArgumentError, match=f"argument '{culprit}'"):
        KERNELS[name](*arguments)
