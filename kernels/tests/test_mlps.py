import pytest
import torch
import torch.nn.functional as F

from popcorn import ArgumentError
from popcorn.kernels import momoe, swiglu_mlp

generator = torch.Generator().manual_seed(0)
x, gate, up, down, logits = (
    torch.randn(shape, generator=generator, dtype=torch.float64)
    for shape in [(2, 5, 6), (4, 6, 7), (4, 6, 7), (4, 7, 6), (2, 5, 4)]
)


def every_expert():
    hidden = F.silu(torch.einsum("bsh,ehi->bsei", x, gate)) * torch.einsum("bsh,ehi->bsei", x, up)
    return torch.einsum("bsei,eih->bseh", hidden, down)


def test_the_dense_mlp_takes_linear_layers_weights():
    torch.testing.assert_close(swiglu_mlp.reference(x, gate[1].T, up[1].T, down[1].T), every_expert()[:, :, 1])


@pytest.mark.parametrize("top_k", [1, 2, 4])
def test_momoe_renormalises_the_top_of_a_softmax_over_all_experts(top_k):
    probabilities = logits.softmax(-1)
    kept = probabilities * (probabilities >= probabilities.topk(top_k).values[..., -1:])
    expected = (every_expert() * (kept / kept.sum(-1, keepdim=True))[..., None]).sum(2)
    torch.testing.assert_close(momoe.reference(x, gate, up, down, logits, top_k), expected)


def test_the_first_of_tied_experts_wins():
    torch.testing.assert_close(momoe.reference(x, gate, up, down, logits * 0, 1), every_expert()[:, :, 0])


@pytest.mark.parametrize(("top_k", "expected"), [(5, "at most the number of experts"), (0, "an integer from 1")])
def test_top_k_is_checked(top_k, expected):
    with pytest.raises(ArgumentError, match=f"'top_k': expected {expected}, got {top_k}"):
        momoe(x, gate, up, down, logits, top_k)
