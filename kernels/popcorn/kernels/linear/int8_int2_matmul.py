from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Int8, Int32
from torch import Tensor

from popcorn import Domain, Sizes, register_kernel
from popcorn.declare.domains import Request


@dataclass(frozen=True)
class _Integers(Domain):
    low: int
    high: int

    def draw(self, request: Request) -> Tensor:
        return request.empty().random_(self.low, self.high + 1, generator=request.generator())

    def hard_values(self, tensor: Tensor, options: Mapping[str, Any]) -> dict[str, Tensor]:
        return {"the largest sums": torch.full_like(tensor, self.low)}


def _matrix(inner: int, cols: int) -> dict[str, int]:
    return {"inner": inner, "cols": cols}


@register_kernel(
    formula="a @ b",
    inputs={"a": _Integers(-128, 127), "b": _Integers(-1, 1)},
    sizes=Sizes(
        # The MLP of BitNet b1.58 2B: up, then down.
        models=[_matrix(2560, 6912), _matrix(6912, 2560)],
        checks={
            "aligned": _matrix(512, 328),
            "odd": _matrix(512, 17),
            "long": _matrix(512, 136),
            **dict.fromkeys(("broad", "wide", "wide-odd", "widest", "many", "huge")),
        },
        scratch=("rows", "cols"),
        tokens=(1, 256, 4096),
    ),
    widths=("inner", "cols"),
    rows="rows",
    follows_autocast=False,
)
def int8_int2_matmul(a: Int8[Tensor, "rows inner"], b: Int8[Tensor, "inner cols"]) -> Int32[Tensor, "rows cols"]:
    """The exact product of 8-bit activations and ternary weights. `b` must hold only -1, 0 and 1."""
    # torch has no general integer product on a GPU. Float64 is exact here, and autocast leaves it alone.
    return (a.double() @ b.double()).int()
