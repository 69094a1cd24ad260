import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from popcorn import Activation, Domain, Free, Labels, Sizes, Switch, Use, register_kernel
from popcorn.declare.domains import Request
from popcorn.kernels._precision import widened
from popcorn.kernels.loss import POSITIVE, VOCABULARIES

PerToken = Float[Tensor, "batch response"]


@dataclass(frozen=True)
class _Policy(Activation):
    """Logits of a nearly uniform distribution, so that ratios to `_EarlierPolicy` fall on both sides of each clip."""

    std: float = 0.5

    def hard_values(self, tensor: Tensor, options: Mapping[str, Any]) -> dict[str, Tensor]:
        return {"logits near 100": tensor + 100, "equal logits": torch.zeros_like(tensor)}


@dataclass(frozen=True)
class _EarlierPolicy(Domain):
    usually_frozen: ClassVar[bool] = True

    def draw(self, request: Request) -> Tensor:
        return request.empty().normal_(-math.log(request.dims["vocab"]), 0.3, generator=request.generator())


@dataclass(frozen=True)
class _Advantages(Domain):
    usually_frozen: ClassVar[bool] = True

    def draw(self, request: Request) -> Tensor:
        advantages = request.empty().uniform_(0.5, 1.5, generator=request.generator())
        advantages[1::2] *= -1
        return advantages

    def hard_values(self, tensor: Tensor, options: Mapping[str, Any]) -> dict[str, Tensor]:
        return {"no advantage": torch.zeros_like(tensor)}


def _batch_and_response(tokens: int) -> dict[str, int]:
    batch = 3 if tokens % 3 == 0 else max(1, tokens // 512)
    return {"batch": batch, "response": -(-tokens // batch)}


@register_kernel(
    formula="-min(r * A, clamp(r, 1 - eps_low, 1 + eps_high) * A) + beta * (exp(d) - d - 1), "
    "r = exp(logp - old_logp), d = ref_logp - logp",
    inputs={
        "logits": _Policy(),
        "old_logp": _EarlierPolicy(),
        "ref_logp": _EarlierPolicy(),
        "completion_ids": Labels("vocab"),
        "advantages": _Advantages(),
    },
    options={
        "temperature": Free(probe=1.7, low=POSITIVE),
        "beta": Switch(off=0.0, on=0.04, probe=0.5, low=0.0),
        "eps_low": Free(probe=0.05, low=0.0),
        "eps_high": Free(probe=0.1, low=0.0),
    },
    sizes=Sizes(
        models=[{"vocab": size} for size in VOCABULARIES[:2]],
        lengths=_batch_and_response,
        checks={
            # As many as a launch grid's second axis holds.
            "far": {"response": 2**16 - 1},
            "many": {"vocab": 64, "batch": 2**16 + 1, "response": 1},
            "widest": None,
        },
        tokens=(256, 1024, 4096),
        uses=[Use({"completion_mask": True}, float32=("old_logp", "ref_logp", "advantages"), tokens=(4096,))],
    ),
    lengths=("batch", "response"),
    rows="batch",
    follows_autocast=False,
)
def grpo_offpolicy(
    logits: Float[Tensor, "batch response+1 vocab"],
    old_logp: PerToken,
    ref_logp: PerToken,
    completion_ids: Int[Tensor, "batch response"],
    advantages: Float[Tensor, "batch"],
    completion_mask: Bool[Tensor, "batch response"] | None = None,
    temperature: float = 0.9,
    beta: float = 0.04,
    eps_low: float = 0.2,
    eps_high: float = 0.4,
) -> tuple[PerToken, PerToken | None, PerToken]:
    """Each token's GRPO loss; then, without gradients, its KL (None if `beta` is 0) and 1 where it was clipped."""

    def masked(values: Tensor) -> Tensor:
        return values if completion_mask is None else values.where(completion_mask, 0)

    scores = (widened(logits[:, :-1]) / temperature).log_softmax(-1)
    logp = scores.gather(-1, masked(completion_ids).long()[..., None])[..., 0]
    ratio, advantage = masked(logp - old_logp).exp(), advantages[:, None]
    free, bounded = ratio * advantage, ratio.clamp(1 - eps_low, 1 + eps_high) * advantage
    loss, clipped = masked(-torch.minimum(free, bounded)), (bounded < free).to(logp.dtype)
    if beta == 0:
        return loss, None, clipped
    gap = masked(ref_logp - logp)
    kl = gap.expm1() - gap
    return loss + beta * kl, kl.detach(), clipped
