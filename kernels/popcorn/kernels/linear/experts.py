import itertools
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from popcorn import Domain, Parameter, Projection, Sizes, Switch, Uniform, Use, register_kernel
from popcorn.declare.domains import Request
from popcorn.declare.spec import Arguments
from popcorn.kernels._precision import common_dtype, widened
from popcorn.kernels.linear._experts import Gate, sorted_choices


@dataclass(frozen=True)
class Choices(Domain):
    """Each token's experts are distinct, as far as there are enough."""

    def draw(self, request: Request) -> Tensor:
        (tokens, top_k), experts = request.shape, request.dims["experts"]
        scores = torch.rand(tokens, max(experts, top_k), device=request.device, generator=request.generator())
        return (scores.topk(top_k).indices % experts).to(request.dtype)

    def hard_values(self, tensor: Tensor, options: Mapping[str, Any]) -> dict[str, Tensor]:
        return {"one expert takes every choice": torch.ones_like(tensor)}


@dataclass(frozen=True)
class Stacked(Projection):
    """gpt-oss, which interleaves its gates, also stores each matrix transposed."""

    def draw(self, request: Request) -> Tensor:
        weight = super().draw(request)
        return weight.mT.contiguous().mT if request.options["interleaved"] else weight


def _some_elsewhere(given: Arguments) -> Arguments:
    """Expert parallelism marks another rank's expert with the number of local ones."""
    choices, experts = given["choices"], len(given["down_weight"])
    return {"choices": choices.masked_fill(choices % 2 == 1, experts).masked_fill(choices == 2, -1)}


def _all_elsewhere(given: Arguments) -> Arguments:
    return {"choices": torch.full_like(given["choices"], len(given["down_weight"]))}


def _dims(*sizes: int) -> dict[str, int]:
    return dict(zip(("experts", "top_k", "hidden", "intermediate"), sizes, strict=True))


def _empty_results(given: Arguments) -> Tensor:
    x: Tensor = given["x"]
    return x.new_empty(x.shape, dtype=common_dtype(x, given["gate_up_weight"], given["down_weight"]))


_SHIFTED = {"alpha": 1.702, "up_offset": 1.0, "limit": 1.5}
_GPT_OSS = _SHIFTED | {"gate_up_bias": True, "down_bias": True, "interleaved": True}
# Gemma 4, DeepSeek V4, Step 3.7 and MiniMax M3.
_OTHER_GATES: list[Mapping[str, Any]] = [
    {"gate": "geglu"},
    {"limit": 1.5},
    {"limit": 1.5, "limit_after": True},
    _SHIFTED,
]
# Many routers leave them in float32.
_SHARES = ("shares",)
_THIN = _dims(5, 3, 80, 144)


@register_kernel(
    formula="sum over k of shares[k] * down_e(activation(gate_e(x)) * up_e(x)), where e = choices[k]",
    inputs={
        "choices": Choices(),
        "shares": Uniform(0.05, 1.0),
        **dict.fromkeys(("gate_up_weight", "down_weight"), Stacked()),
        **dict.fromkeys(("gate_up_bias", "down_bias"), Parameter(mean=0.0)),
    },
    options={
        "alpha": Switch(1.0, on=1.702, probe=0.6, low=sys.float_info.min),
        "up_offset": Switch(0.0, on=1.0, probe=-0.4),
        "limit": Switch(None, on=1.5, probe=0.7, low=sys.float_info.min),
    },
    hard_values={"some choices name no expert": _some_elsewhere, "no choice names an expert": _all_elsewhere},
    sizes=Sizes(
        # One rank's experts, of eight ranks for Qwen3 30B-A3B and four for gpt-oss 20B. Their float64 copies fit.
        models=[_dims(16, 8, 2048, 768), _dims(8, 4, 2880, 2880)],
        tokens=(1, 64, 1024),
        checks={
            "aligned": _THIN,
            "odd": _dims(5, 3, 17, 35),
            "long": _THIN,
            "many": _dims(5, 3, 16, 32),
            **dict.fromkeys(("broad", "wide", "wide-odd", "widest")),
        },
        scratch=("...", "top_k", "hidden"),
        uses=[
            # Kimi K2 has more experts than a byte counts.
            Use({}, _SHARES, (1, 1024), mixed_at=("aligned",), far={"...": 1100, "experts": 384, "top_k": 8}),
            Use(_GPT_OSS, tokens=(1, 1024)),
            Use(_GPT_OSS, _SHARES, mixed_at=("aligned",)),
            *(Use(gate, wide) for gate in _OTHER_GATES for wide in ((), _SHARES)),
        ],
    ),
    widths=("hidden", "intermediate"),
    rows="...",
    empty_results=_empty_results,
)
def experts(
    x: Float[Tensor, "... hidden"],
    choices: Int[Tensor, "... top_k"],
    shares: Float[Tensor, "... top_k"],
    gate_up_weight: Float[Tensor, "experts 2*intermediate hidden"],
    down_weight: Float[Tensor, "experts hidden intermediate"],
    gate_up_bias: Float[Tensor, "experts 2*intermediate"] | None = None,
    down_bias: Float[Tensor, "experts hidden"] | None = None,
    gate: Literal["swiglu", "geglu"] = "swiglu",
    interleaved: bool = False,
    alpha: float = 1.0,
    up_offset: float = 0.0,
    limit: float | None = None,
    limit_after: bool = False,
) -> Float[Tensor, "... hidden"]:
    """A mixture of gated MLPs, given a router's `choices` of experts and their `shares` of each token's result.

    A choice that names no expert adds nothing. The first projection gives the gates and then the ups, or with
    `interleaved` a gate and its up in turn. They are joined as `f(alpha * gate) / alpha * (up + up_offset)`, where `f`
    is SiLU or the tanh GELU. With `limit`, up is first clamped to within it, and so is the gate, from above only:
    before `f`, or with `limit_after` after it. Pass a weight that is stored transposed as `weight.mT`, which no kernel
    copies. The products follow autocast.
    """
    dtype, join = (
        common_dtype(x, gate_up_weight, down_weight),
        Gate(gate, interleaved, alpha, up_offset, limit, limit_after),
    )
    order, ends = sorted_choices(choices, len(down_weight))
    sizes = [end - start for start, end in itertools.pairwise([0, *ends.tolist(), len(order)])]
    tokens = widened(x).reshape(x.shape[:-1].numel(), x.shape[-1])
    # Gathering from a wide copy makes the backward add a token's gradients widely too.
    *rows, strays = tokens[order // max(choices.shape[-1], 1)].to(dtype).split(sizes)
    projected = _each_linear(rows, gate_up_weight, gate_up_bias)
    hidden = join.apply(widened(torch.cat(projected))).to(dtype).split(sizes[:-1])
    results = torch.cat([*_each_linear(hidden, down_weight, down_bias), torch.zeros_like(strays)])
    by_choice = results[order.argsort()].view(*choices.shape, x.shape[-1])
    return (by_choice * widened(shares)[..., None]).sum(-2).to(dtype)


def _each_linear(rows: Sequence[Tensor], weight: Tensor, bias: Tensor | None) -> list[Tensor]:
    biases = [None] * len(weight) if bias is None else bias.to(rows[0].dtype).unbind()
    return [F.linear(*each) for each in zip(rows, weight.to(rows[0].dtype).unbind(), biases, strict=True)]
