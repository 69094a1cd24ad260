"""The losses between distributions, and the policy loss, against torch and closed forms."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from popcorn.kernels import grpo_offpolicy, jsd, kl_div, linear_jsd, tvd

pytestmark = pytest.mark.filterwarnings("ignore::popcorn.UnvalidatedWarning", "ignore:reduction. 'mean'")


def randn(*shape, seed=0):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


log_p, log_q = (randn(5, 11, seed=seed).log_softmax(-1) for seed in (0, 1))


@pytest.mark.parametrize("reduction", ["mean", "sum", "batchmean", "none"])
@pytest.mark.parametrize("log_target", [False, True])
def test_kl_div_is_torchs(reduction, log_target):
    target = log_q if log_target else log_q.exp().index_fill(1, torch.tensor([3]), 0)
    expected = F.kl_div(log_p, target, reduction=reduction, log_target=log_target)
    assert_close(kl_div(log_p, target, reduction, log_target), expected)


def test_tvd_is_half_the_l1_distance():
    p, q = log_p.exp(), log_q.exp()
    for reduction in ("mean", "sum", "none"):
        assert_close(tvd(p, q, reduction), F.l1_loss(p, q, reduction=reduction) / 2)
    assert tvd(torch.eye(3), torch.eye(3).roll(1, 0), "batchmean") == 1


def test_jsd_is_the_entropy_that_mixing_adds_and_a_kl_at_each_end():
    def entropy(probabilities):
        return torch.special.entr(probabilities).sum(-1).mean()

    p, q = log_p.exp(), log_q.exp()
    assert_close(jsd(log_p, log_q, 0.2), entropy(0.8 * p + 0.2 * q) - 0.8 * entropy(p) - 0.2 * entropy(q))
    assert_close(jsd(log_p, log_q, 0.0), F.kl_div(log_p, q, reduction="batchmean"))
    assert_close(jsd(log_p, log_q, 1.0), F.kl_div(log_q, p, reduction="batchmean"))


def test_linear_jsd_is_jsd_of_two_heads():
    student, teacher, student_weight, teacher_weight = randn(5, 4), randn(5, 6), randn(11, 4), randn(11, 6)
    sides = [(x @ w.T / 2).log_softmax(-1) for x, w in ((student, student_weight), (teacher, teacher_weight))]
    assert_close(linear_jsd(student, teacher, student_weight, teacher_weight, 0.3, 2.0), jsd(*sides, 0.3))


def test_grpo_clips_only_the_moves_that_would_gain():
    logits = torch.zeros(2, 4, 8, requires_grad=True)
    logp, ids = torch.full((2, 3), -math.log(8)), torch.zeros(2, 3, dtype=torch.long)
    old = logp - torch.tensor([0.5, 1.0, 2.0]).log()
    loss, kl, clipped = grpo_offpolicy(logits, old, logp + 1, ids, torch.tensor([1.0, -1.0]), beta=0.5)
    assert_close(kl, torch.full((2, 3), math.e - 2))
    assert_close(loss - 0.5 * kl, torch.tensor([[-0.5, -1.0, -1.4], [0.8, 1.0, 2.0]]))
    assert clipped.tolist() == [[0, 0, 1], [1, 0, 0]] and not kl.requires_grad


def test_grpo_ignores_whatever_padding_holds():
    logits, mask = randn(1, 3, 8).requires_grad_(), torch.tensor([[True, False]])
    logp, ids = torch.tensor([[-2.0, -torch.inf]]), torch.tensor([[1, -100]])
    results = grpo_offpolicy(logits, logp, logp, ids, torch.ones(1), mask)
    results[0].sum().backward()
    assert [each[0, 1].item() for each in results] == [0, 0, 0]
    assert logits.grad[0, 0].all() and not logits.grad[0, 1:].any()
    assert grpo_offpolicy(logits, logp, logp, ids, torch.ones(1), mask, beta=0.0)[1] is None
