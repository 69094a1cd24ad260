"""The reference of `experts`, against each token worked out alone."""

import math

import pytest
import torch

from popcorn import ArgumentError
from popcorn.kernels import experts


def gelu(g):
    return 0.5 * g * (1 + torch.tanh(math.sqrt(2 / math.pi) * (g + 0.044715 * g**3)))


GATES = [
    ({}, lambda g, u: g * g.sigmoid() * u),
    ({"gate": "geglu"}, lambda g, u: gelu(g) * u),
    ({"gate": "geglu", "alpha": 2.0}, lambda g, u: gelu(2 * g) / 2 * u),
    ({"limit": 1.5}, lambda g, u: g.clamp(max=1.5) * g.clamp(max=1.5).sigmoid() * u.clamp(-1.5, 1.5)),
    ({"limit": 1.5, "limit_after": True}, lambda g, u: (g * g.sigmoid()).clamp(max=1.5) * u.clamp(-1.5, 1.5)),
    ({"interleaved": True, "alpha": 1.702, "up_offset": 1.0}, lambda g, u: g * (1.702 * g).sigmoid() * (u + 1)),
]


def inputs():
    torch.manual_seed(0)
    x, *parameters = (torch.randn(s, dtype=torch.float64) for s in [(4, 5), (3, 12, 5), (3, 5, 6), (3, 12), (3, 5)])
    # Nobody chooses expert 1, one token chooses an expert twice, and one chooses none.
    return x, torch.tensor([[2, 0], [2, 2], [3, 0], [-1, 2**40]]), torch.rand(4, 2), *parameters


@pytest.mark.parametrize(("options", "join"), GATES, ids=[str(options) for options, _ in GATES])
def test_each_token_is_the_sum_of_its_experts_shares(options, join):
    x, choices, shares, gate_up, down, gate_up_bias, down_bias = given = inputs()
    expected = torch.zeros_like(x)
    for token, rank in ((choices >= 0) & (choices < 3)).nonzero().tolist():
        expert = choices[token, rank]
        both = gate_up[expert] @ x[token] + gate_up_bias[expert]
        hidden = join(both[::2], both[1::2]) if options.get("interleaved") else join(both[:6], both[6:])
        expected[token] += shares[token, rank] * (down[expert] @ hidden + down_bias[expert])
    torch.testing.assert_close(experts(*given, **options, backend="torch"), expected)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("limit", 0.0),
        ("alpha", -1.0),
        ("gate", "relu"),
        ("shares", torch.ones(4, 3)),
        ("choices", torch.ones(4, 2)),
        ("gate_up_weight", torch.ones(3, 5, 12)),
    ],
)
def test_a_wrong_argument_is_named(name, value):
    with pytest.raises(ArgumentError, match=name):
        experts(**dict(zip(experts.spec.positional, inputs(), strict=False)) | {name: value})
