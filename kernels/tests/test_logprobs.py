import pytest
import torch
import torch.nn.functional as F
from judging import small_case
from torch.utils._python_dispatch import TorchDispatchMode

import popcorn
from popcorn import KERNELS, nn
from popcorn.declare.samples import draw
from popcorn.kernels import linear_logprobs
from popcorn.measure.judge import judge

pytestmark = pytest.mark.filterwarnings("ignore::popcorn.UnvalidatedWarning")
CPU = torch.device("cpu")
OPTIONS = {"ignore_index": 1, "temperature": 0.7, "softcap": 3.0, "logit_scale": 1.5, "return_stats": True}


def inputs(rows=9):
    torch.manual_seed(rows)
    x, weight, bias = (torch.randn(shape, dtype=torch.float64) for shape in ((2, rows, 8), (5, 8), (5,)))
    return x.requires_grad_(), weight.requires_grad_(), torch.randint(5, (2, rows)), bias.requires_grad_()


def with_gradients(results, given):
    floats = [each for each in results if each.is_floating_point()]
    total = sum((each * torch.linspace(at, 2, each.numel()).view(each.shape)).sum() for at, each in enumerate(floats))
    return *results, *torch.autograd.grad(total, [each for each in given if each.requires_grad])


def by_torch(x, weight, labels, bias):
    scores = 3.0 * torch.tanh(F.linear(x, weight, bias) * 1.5 / 3.0) / 0.7
    chosen = -F.cross_entropy(scores.mT, labels, ignore_index=1, reduction="none")
    entropy = torch.distributions.Categorical(logits=scores).entropy()
    return chosen, entropy, scores.argmax(-1), scores.mean(-1), scores.exp().sum(-1).log()


@pytest.mark.parametrize("way", ["op", "nn", "compiled", "halves"])
def test_every_result_and_gradient_is_torchs(way, monkeypatch):
    function = linear_logprobs if way == "op" else nn.linear_logprobs
    if way == "compiled":
        function = torch.compile(function, fullgraph=True, backend="eager")
    if way == "halves":
        monkeypatch.setattr("popcorn.nn.logprobs.HUGE", 50)
    given = inputs()
    with popcorn.trace(quiet=True) as trace:
        found = with_gradients(function(*given, **OPTIONS), given)
    torch.testing.assert_close(found, with_gradients(by_torch(*given), given))
    assert [item.case.dims["..."] for item in trace.cases] == ([18, 9] if way == "halves" else [18])


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_a_loss_for_each_token_goes_through_it_and_never_holds_the_logits(smoothing):
    sizes = []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            sizes.append(result.numel() if torch.is_tensor(result) else 0)
            return result

    loss = nn.LinearCrossEntropyLoss(4, 100, reduction="none", label_smoothing=smoothing)
    with popcorn.trace(quiet=True) as trace, Sizes():
        loss(torch.randn(64, 4), torch.arange(64)).sum().backward()
    assert [item.op for item in trace.cases] == ["linear_logprobs"] and max(sizes) == 32 * 100


def test_autocast_is_followed_by_one_kind_of_call():
    x, weight, labels, _ = (each.float() if each.is_floating_point() else each for each in inputs())
    with popcorn.trace(quiet=True) as trace, torch.autocast("cpu"):
        found, expected = nn.linear_logprobs(x, weight, labels), linear_logprobs.reference(x, weight, labels)
    torch.testing.assert_close(found, expected)
    assert [item.case.dtype_label() for item in trace.cases] == ["bf16"]


@pytest.mark.parametrize(
    "wrong",
    [{"temperature": 0}, {"softcap": -1.0}, {"labels": torch.zeros(3).long()}, {"weight": torch.ones(5, 8).long()}],
)
def test_bad_input_is_named(wrong):
    given = dict(zip(("x", "weight", "labels"), inputs(), strict=False))
    with pytest.raises(popcorn.ArgumentError, match=f"argument '{next(iter(wrong))}'"):
        nn.linear_logprobs(**given | wrong)


def last_of_ties(results, x, weight, *rest):
    return *results[:2], len(weight) - 1 - F.linear(x, weight).flip(-1).argmax(-1), *results[3:]


def entropy_without_gradient(results, *given):
    return results[0], results[1].detach() + 0 * results[0], *results[2:]


@pytest.mark.parametrize("fault", [None, last_of_ties, entropy_without_gradient])
def test_the_judge_passes_the_statistics_in_bf16_and_sees_their_faults(fault):
    spec, case = linear_logprobs.spec, small_case("linear_logprobs", tokens=39, return_stats=True)
    function = spec.reference if fault is None else lambda *given: fault(spec.reference(*given), *given)
    verdict = judge(spec, function, case, draw(spec, case, CPU), CPU, True)
    assert verdict.status == ("pass" if fault is None else "fail"), verdict.reason


MASKS = [(name, param.name) for name, op in KERNELS.items() for param in op.spec.tensors if "mask" in param.name]


@pytest.mark.parametrize(("name", "mask"), MASKS)
def test_a_mask_may_hold_bools_integers_or_floats(name, mask):
    op, case = KERNELS[name], small_case(name, dtype="float32", tokens=18, **{mask: True})
    given = draw(op.spec, case, CPU)
    kept = given[mask] != 0
    expected = op.reference(**given | {mask: kept})
    assert not kept.all()
    for dtype in (torch.bool, torch.uint8, torch.int32, torch.int64, torch.bfloat16, torch.float32):
        given[mask] = kept.to(dtype)
        torch.testing.assert_close(op(**given), expected)
        torch.testing.assert_close(op.lean(**given, otherwise=op.reference), expected)
    torch.testing.assert_close(torch.compile(lambda: op(**given), fullgraph=True, backend="eager")(), expected)
