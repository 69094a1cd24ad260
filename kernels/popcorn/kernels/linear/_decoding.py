"""What the products of a decoding step share. They compute in their input's dtype, under autocast too."""

from collections.abc import Sequence

from torch import Tensor

from popcorn import Sizes, Use
from popcorn.declare.spec import Dims
from popcorn.kernels.linear._products import NOT_WIDE, projected
from popcorn.kernels.linear_attention._scan import no_autocast

ROWS = (1, 8, 32, 128)


def step_sizes(models: Sequence[Dims], aligned: Dims, odd: Dims, *changes: dict[str, object]) -> Sizes:
    """Each of `changes` is a use beside the usual one."""
    uses = [Use(each, tokens=ROWS[:3:2] if each else (), grad=False, float16=True) for each in ({}, *changes)]
    checks = {"aligned": aligned, "odd": odd, "long": aligned, **dict.fromkeys(("broad", "many", "huge")), **NOT_WIDE}
    return Sizes(models, checks=checks, tokens=ROWS, uses=uses)


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    with no_autocast(x):
        return projected(x, weight, bias)
