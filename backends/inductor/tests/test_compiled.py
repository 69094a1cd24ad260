import pytest
import torch
from jaxtyping import Float
from torch import Tensor
from torch._dynamo.utils import counters

import popcorn
from popcorn.kernels import cross_entropy, rms_norm


def test_it_passes_the_judge_with_gradients():
    logits, labels = torch.randn(2, 5, 24, requires_grad=True), torch.randint(24, (2, 5))
    assert [r for r in cross_entropy.validate(logits, labels, backend="inductor") if r.status != "pass"] == []


def test_a_new_length_or_rank_compiles_nothing():
    weight, graphs = torch.randn(48, requires_grad=True), []
    for shape in [(5,), (7,), (48,), (2, 9), (3, 4, 5), (200,)]:
        x = torch.randn(*shape, 48, requires_grad=True)
        y, expected = rms_norm(x, weight, backend="inductor"), rms_norm.reference(x, weight)
        torch.testing.assert_close(
            (y, torch.autograd.grad(y.sum(), x)), (expected, torch.autograd.grad(expected.sum(), x))
        )
        graphs.append(counters["stats"]["unique_graphs"])
    assert len(set(graphs)) == 1 and graphs[0] > 0
    assert not hasattr(x, "_dynamo_weak_dynamic_indices")


def test_it_serves_a_users_op_too():
    @popcorn.register_kernel()
    def cube(x: Float[Tensor, "... hidden"], *, shift: float = 1.0):
        return x**3 + shift

    assert cube(torch.full((2, 3), 2.0), shift=0.5, backend="inductor").tolist() == [[8.5] * 3] * 2


def test_without_a_compiler_it_says_so(monkeypatch):
    from popcorn.backends.inductor import _lacks_compiler

    monkeypatch.setenv("CXX", "no-such-compiler")
    _lacks_compiler.cache_clear()
    try:
        with pytest.raises(popcorn.BackendUnavailableError, match=r"C\+\+ compiler"):
            rms_norm(torch.ones(1, 3), torch.ones(3), backend="inductor")
    finally:
        _lacks_compiler.cache_clear()
