"""The scan's reference, which works in chunks, against its formula taken a token at a time."""

import itertools

import pytest
import torch
from torch.testing import assert_close

import popcorn
from popcorn.kernels import mamba2_scan

pytestmark = pytest.mark.filterwarnings("ignore::popcorn.UnvalidatedWarning")


def drawn(batch, seq, states):
    generator = torch.Generator().manual_seed(0)
    shapes = (batch, seq, 4, 3), (batch, seq, 4), (4,), (batch, seq, 2, 5), (batch, seq, 2, 5), (4,), (states, 4, 3, 5)
    x, dt, a, *others = (torch.randn(shape, dtype=torch.float64, generator=generator) for shape in shapes)
    return [each.requires_grad_() for each in (x, dt.sigmoid(), -a.sigmoid() / 8, *others)]


def by_tokens(x, dt, a, b, c, d, state):
    b, c = b[:, :, [0, 0, 1, 1]], c[:, :, [0, 0, 1, 1]]
    outputs = [x[:, :0]]
    for t in range(x.shape[1]):
        added = torch.einsum("bh,bhp,bhn->bhpn", dt[:, t], x[:, t], b[:, t])
        state = (dt[:, t] * a).exp()[..., None, None] * state + added
        outputs.append((torch.einsum("bhpn,bhn->bhp", state, c[:, t]) + d[:, None] * x[:, t])[:, None])
    return torch.cat(outputs, 1), state


def with_gradients(results, inputs):
    return results, torch.autograd.grad(sum(each.sin().sum() for each in results), inputs)


@pytest.mark.parametrize("seq", [1, 64, 150])
def test_rows(seq):
    inputs = drawn(2, seq, 2)
    assert_close(with_gradients(mamba2_scan(*inputs, True), inputs), with_gradients(by_tokens(*inputs), inputs))


def test_packed_sequences_and_an_empty_one():
    x, dt, a, b, c, d, states = inputs = drawn(1, 80, 4)
    edges = [0, 3, 3, 79, 80]
    outputs, finals = zip(
        *(
            by_tokens(x[:, start:end], dt[:, start:end], a, b[:, start:end], c[:, start:end], d, state[None])
            for state, (start, end) in zip(states, itertools.pairwise(edges), strict=True)
        ),
        strict=True,
    )
    expected = with_gradients((torch.cat(outputs, 1), torch.cat(finals)), inputs)
    assert_close(with_gradients(mamba2_scan(*inputs, True, torch.tensor(edges)), inputs), expected)


def test_a_weak_decay_after_a_huge_one_keeps_float32s_precision():
    x, dt, a, b, c, d, state = (each.detach() for each in drawn(1, 40, 1))
    dt[:, 3], x[:, 3] = 1e7, 0
    found = mamba2_scan(*(each.float() for each in (x, dt, a, b, c, d, state)))
    assert_close(found.double(), by_tokens(x, dt, a, b, c, d, state)[0], rtol=1e-4, atol=1e-4)


def test_groups_must_divide_the_heads():
    x, dt, a, b, c, *_ = drawn(1, 2, 1)
    with pytest.raises(popcorn.ArgumentError, match="'B': expected a number of groups that divides the heads"):
        mamba2_scan(x[:, :, :3], dt[:, :, :3], a[:3], b, c)
