"""The references of the running sums, gates and shifts, against torch's own operations and closed forms."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from popcorn import KERNELS, ArgumentError

pytestmark = pytest.mark.filterwarnings("ignore::popcorn.UnvalidatedWarning")


def random(*shape, seed=0):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("head_first", [False, True])
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("chunk_size", [None, 3])
def test_a_running_sum_is_a_triangular_matrix(chunk_size, reverse, head_first):
    x, chunks = random(2, 7, 7, 3), torch.arange(7) // (chunk_size or 7)
    same_chunk = (chunks[:, None] == chunks).double()
    matrix = same_chunk.triu() if reverse else same_chunk.tril()
    expected = 0.5 * torch.einsum("ti,bhiw->bhtw" if head_first else "ti,bihw->bthw", matrix, x)
    name, given = ("chunk_local_cumsum", (x, chunk_size)) if chunk_size else ("chunk_global_cumsum", (x,))
    assert_close(KERNELS[name](*given, reverse, 0.5, head_first), expected)


@pytest.mark.parametrize(("lower_bound", "gate"), [(None, -2 * math.log(4)), (-5.0, -4.5)])
def test_the_kda_gate_and_its_sum_at_a_known_point(lower_bound, gate):
    bias, rates = random(2, 3), torch.full((2,), math.log(2), dtype=torch.float64)
    g = (math.log(3) - bias).expand(1, 5, 2, 3)
    assert_close(KERNELS["kda_gate"](g, rates, bias.flatten(), lower_bound), torch.full_like(g, gate))
    counts = torch.tensor([1, 2, 1, 2, 1.0], dtype=torch.float64)[:, None, None].expand_as(g)
    assert_close(KERNELS["kda_gate_cumsum"](g, rates, 2, 3.0, bias, lower_bound), 3 * gate * counts)
    assert KERNELS["kda_gate"](g.bfloat16(), rates.bfloat16()).dtype == torch.float32


def test_logsumexp_scales_first_and_does_not_overflow():
    x = random(2, 3, 5)
    assert_close(KERNELS["logsumexp"](x + 1e4, 0.5), (x / 2).exp().sum(-1).log() + 5e3)


def test_mean_pooling_averages_a_short_last_chunk_over_its_own_tokens():
    x = random(2, 7, 2, 3)
    expected = F.avg_pool1d(x.flatten(2).mT, 3, ceil_mode=True).mT.unflatten(2, (2, 3))
    assert_close(KERNELS["mean_pooling"](x, 3), expected)


def test_solve_tril_inverts_each_block_and_ignores_the_upper_triangle():
    A = random(2, 7, 2, 4)
    for given, got in zip(A.split(4, 1), KERNELS["solve_tril"](A).split(4, 1), strict=True):
        size = given.shape[1]
        inverse = (torch.eye(size) + given.transpose(1, 2)[..., :size].tril(-1)).inverse()
        assert_close(got.transpose(1, 2), F.pad(inverse, (0, 4 - size)))


def test_a_shift_and_a_mix_interpolate_towards_the_previous_token():
    x, shares = random(2, 4, 3), random(6, 1, 1, 3, seed=1)
    previous = torch.cat((torch.zeros_like(x[:, :1]), x[:, :-1]), 1)
    delta = KERNELS["token_shift"](x)
    assert_close(KERNELS["rwkv7_addcmul"](x, delta, *shares), tuple(x.lerp(previous, share) for share in shares))
    assert KERNELS["rwkv7_addcmul"](x, delta, *shares[:5])[5] is None


def test_rwkv7s_key_update_and_output_gate():
    k, a, ka = random(2, 4, 3), random(2, 4, 3, seed=1), random(3, seed=2)
    assert_close(KERNELS["rwkv7_k_update"](k, a, ka), k.lerp(k * a, ka))
    (o, r, k, v, g), r_k = random(5, 2, 4, 2, 3), random(2, 3, seed=1)
    bonus = torch.einsum("bthk,bthk,hk,bthv->bthv", r, k, r_k, v)
    assert_close(KERNELS["rwkv7_gate_output"](o, r, k, r_k, v, g), g * (o + bonus))


@pytest.mark.parametrize(
    ("name", "given", "argument"),
    [
        ("chunk_local_cumsum", (0,), "chunk_size"),
        ("mean_pooling", (2.5,), "chunk_size"),
        ("kda_gate", (random(2), random(5)), "dt_bias"),
        ("kda_gate", (random(2), None, 1.0), "lower_bound"),
    ],
)
def test_a_wrong_call_names_its_argument(name, given, argument):
    with pytest.raises(ArgumentError, match=f"argument '{argument}'"):
        KERNELS[name](random(1, 4, 2, 3), *given)
