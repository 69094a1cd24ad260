from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from popcorn import Choice, Domain, Projection, Rule, Sizes, Use, register_kernel
from popcorn.declare.domains import Request
from popcorn.declare.spec import Arguments
from popcorn.kernels._precision import common_dtype, widened
from popcorn.kernels.linear._mlp import gated_mlp
from popcorn.kernels.positional import batch_and_seq


@dataclass(frozen=True)
class Ranks(Domain):
    """Evenly spaced scores in a random order, so that no rounding changes which are highest."""

    def draw(self, request: Request) -> Tensor:
        order = request.empty(torch.float32).uniform_(generator=request.generator()).argsort(-1)
        return (order * (4 / request.shape[-1])).to(request.dtype)

    def hard_values(self, tensor: Tensor, options: Mapping[str, Any]) -> dict[str, Tensor]:
        return {"every token picks the same experts": tensor.sort(-1).values, "tied scores": torch.zeros_like(tensor)}


def _moe(experts: int, hidden: int, intermediate: int) -> dict[str, int]:
    return {"experts": experts, "hidden": hidden, "intermediate": intermediate}


def _empty_results(given: Arguments) -> Tensor:
    x: Tensor = given["x"]
    return x.new_empty(x.shape, dtype=common_dtype(x, given["gate_weight"], given["up_weight"], given["down_weight"]))


@register_kernel(
    formula="sum over the top_k experts e of softmax(their router_logits)[e] * swiglu_mlp_e(x)",
    inputs={"router_logits": Ranks(), **dict.fromkeys(("gate_weight", "up_weight", "down_weight"), Projection())},
    options={"top_k": Choice((2, 1, 4, 8))},
    rules=[Rule("top_k", "at most the number of experts", lambda dims: dims["top_k"] <= dims["experts"])],
    sizes=Sizes(
        # OLMoE 1B-7B and Qwen3 30B-A3B, which both mix 8 experts.
        models=[_moe(64, 2048, 1024), _moe(128, 2048, 768)],
        lengths=batch_and_seq,
        checks={
            "aligned": _moe(10, 40, 136),
            "odd": _moe(9, 17, 35),
            "long": _moe(9, 24, 40),
            "far": {"experts": 9},
            "many": _moe(8, 16, 32),
            **dict.fromkeys(("broad", "wide", "wide-odd", "widest")),
        },
        scratch=("batch", "seq", "top_k", "hidden"),
        uses=[
            Use({"top_k": 8}, tokens=(16, 4096)),
            # Kimi K2 has more experts than a byte counts.
            Use({"top_k": 8}, ("router_logits",), far={"seq": 1100, "experts": 384}),
            Use({}, ("router_logits",)),
        ],
    ),
    lengths=("batch", "seq"),
    widths=("hidden", "intermediate"),
    sized_by=("top_k",),
    rows="seq",
    empty_results=_empty_results,
)
def momoe(
    x: Float[Tensor, "batch seq hidden"],
    gate_weight: Float[Tensor, "experts hidden intermediate"],
    up_weight: Float[Tensor, "experts hidden intermediate"],
    down_weight: Float[Tensor, "experts intermediate hidden"],
    router_logits: Float[Tensor, "batch seq experts"],
    top_k: int = 2,
) -> Float[Tensor, "batch seq hidden"]:
    """A mixture of SwiGLU experts. Of tied scores, the first wins. The products follow autocast."""
    scores, chosen = widened(router_logits).flatten(0, 1).sort(dim=-1, descending=True, stable=True)
    shares, chosen, tokens = scores[:, :top_k].softmax(-1), chosen[:, :top_k], x.flatten(0, 1)
    mixed = torch.zeros_like(widened(tokens))
    for expert, weights in enumerate(zip(gate_weight.unbind(), up_weight.unbind(), down_weight.unbind(), strict=True)):
        token, rank = torch.where(chosen == expert)
        mixed.index_add_(0, token, (gated_mlp(tokens[token], *weights) * shares[token, rank, None]).to(mixed.dtype))
    return mixed.reshape(x.shape).to(common_dtype(x, gate_weight, up_weight, down_weight))
