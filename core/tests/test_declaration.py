from typing import Literal

import pytest
import torch
from jaxtyping import Float, Int
from torch import Tensor
from toy import inputs, new_op

import popcorn
from popcorn.declare.plan import plan

pytestmark = pytest.mark.filterwarnings("ignore::popcorn.UnvalidatedWarning")
x, weight = inputs()


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((x, weight[:63]), r"'weight': expected shape \[hidden\] with hidden = 64, as in x, got \[63\]"),
        ((x, weight[None]), r"'weight': expected shape \[hidden\], got \[1, 64\]"),
        ((x[0, 0], weight), r"'x': expected shape \[..., hidden\], got \[\]"),
        ((x.long(), weight), "'x': expected a tensor of float dtype, got int64"),
        ((x.tolist(), weight), "'x': expected a tensor .* got list"),
        ((x, None), "'weight': expected a tensor .* got NoneType"),
        ((x, weight, 1e-6), "'bias': expected a tensor .* got float"),
        *(((x, weight, None, bad), "'gain': expected a finite number from 0, got") for bad in (-1.0, "2", None)),
        *(((x, weight, None, bad), "'gain': expected") for bad in (float("nan"), float("inf"), weight, weight[0])),
    ],
)
def test_a_wrong_call_names_the_argument_even_after_a_right_one(args, message):
    op = new_op()
    op(x, weight)
    with pytest.raises(popcorn.ArgumentError, match=message):
        op(*args)


def test_formula_and_broadcast_axes_and_keyword_options():
    @popcorn.register_kernel()
    def halves(x: Float[Tensor, "n 2*h"], y: Float[Tensor, "#n h"], *, side: Literal["left", "right"] = "left"):
        return x.chunk(2, -1)[side == "right"] * y

    assert halves(torch.ones(3, 8), torch.full((1, 4), 2.0), side="right").sum() == 24
    for args, kwargs, message in [
        ((torch.ones(3, 7), torch.ones(3, 4)), {}, r"2\*h = 8"),
        ((torch.ones(3, 8), torch.ones(2, 4)), {}, "equal to 1 or n"),
        ((torch.ones(3, 8), torch.ones(3, 4)), {"side": "up"}, "one of 'left', 'right', got 'up'"),
    ]:
        with pytest.raises(popcorn.ArgumentError, match=message):
            halves(*args, **kwargs)
    halves.register("left_only")(lambda x, y, side: x.chunk(2, -1)[0] * y)
    assert halves.validate(torch.randn(3, 8), torch.randn(3, 4), side="right", backend="left_only")[0].status == "fail"


def test_declarations_that_cannot_work_say_why():
    def bare(x: Tensor): ...
    def reserved(x: Float[Tensor, "n"], backend: str = ""): ...
    def starred(x: Float[Tensor, "n"], *rest): ...

    for reference, message in [(bare, "annotate 'x'"), (reserved, "rename 'backend'"), (starred, "name every")]:
        with pytest.raises(popcorn.DeclarationError, match=message):
            popcorn.register_kernel()(reference)
    with pytest.raises(popcorn.DeclarationError, match="must take"):
        new_op().register("short")(lambda x: x)
    with pytest.raises(popcorn.DeclarationError, match="choose another name"):
        new_op().register("torch")(lambda *args: None)


def test_integer_inputs_need_a_domain_unless_given():
    @popcorn.register_kernel()
    def pick(x: Float[Tensor, "n d"], at: Int[Tensor, "n"]):
        return x.gather(1, at[:, None])

    pick.register("mine")(lambda x, at: x[torch.arange(len(x)), at][:, None])
    with pytest.raises(popcorn.DeclarationError, match="cannot guess valid values for 'at'"):
        pick.validate(backend="mine", device="cpu")
    assert {r.status for r in pick.validate(x, torch.arange(8), backend="mine")} == {"pass"}


def test_the_plan_is_the_same_every_time_and_starts_with_what_admits_a_call():
    cases = plan(new_op().spec, "cpu")
    assert cases == plan(new_op().spec, "cpu")
    assert cases[0].thorough and cases[0].timed
