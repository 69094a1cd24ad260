import math
from dataclasses import dataclass
from typing import ClassVar

from jaxtyping import Float, Int, Shaped
from torch import Tensor

from popcorn import Domain, Free, Labels, Logits, Mask, Sizes, Uniform, Use, register_kernel
from popcorn.declare.domains import Request
from popcorn.declare.spec import FAR
from popcorn.kernels._precision import widened
from popcorn.kernels.loss import VOCABULARIES
from popcorn.kernels.loss.selective_log_softmax import _batch_and_response


@dataclass(frozen=True)
class _NearThePolicy(Domain):
    """Log-probabilities like those that unit logits give to a random token."""

    usually_frozen: ClassVar[bool] = True

    def draw(self, request: Request) -> Tensor:
        return request.empty().normal_(-math.log(request.dims["vocab"]) - 0.5, 0.5, generator=request.generator())


@dataclass(frozen=True)
class _Advantages(Uniform):
    usually_frozen: ClassVar[bool] = True


@dataclass(frozen=True)
class _ZerosAndOnes(Mask):
    usually_frozen: ClassVar[bool] = True

    def draw(self, request: Request) -> Tensor:
        return super().draw(request).to(request.dtype)


@register_kernel(
    formula="(beta * (exp(d) - d - 1) - advantages * exp(logp - stop_gradient(logp))) * mask, d = ref_logp - logp",
    inputs={
        "logits": Logits(std=1.0),
        "ref_logp": _NearThePolicy(),
        "input_ids": Labels("vocab"),
        "advantages": _Advantages(-2.0, 2.0),
        "completion_mask": _ZerosAndOnes(),
    },
    options={"beta": Free(probe=0.7)},
    sizes=Sizes(
        models=[{"vocab": size} for size in VOCABULARIES[:2]],
        lengths=_batch_and_response,
        checks={
            "far": {"response": FAR},
            "many": {"vocab": 64, "batch": 2**16 + 1, "response": 2},
            "broad": None,
            "widest": None,
        },
        uses=[Use({"completion_mask": True}, float32=("ref_logp", "advantages", "completion_mask"), tokens=(4096,))],
    ),
    lengths=("batch", "response"),
    rows="batch",
    follows_autocast=False,
)
def grpo(
    logits: Float[Tensor, "batch response+1 vocab"],
    ref_logp: Float[Tensor, "batch response"],
    input_ids: Int[Tensor, "batch response+1"],
    advantages: Float[Tensor, "batch"],
    beta: float = 0.1,
    completion_mask: Shaped[Tensor, "batch response"] | None = None,
) -> Float[Tensor, "batch response"]:
    """On-policy GRPO's loss for each token, and 0 where the mask is 0. Position t predicts `input_ids[:, t + 1]`."""
    scores = widened(logits[:, :-1]).log_softmax(-1)
    logp = scores.gather(-1, input_ids[:, 1:, None].long())[..., 0]
    drift, advantage = ref_logp.to(logp.dtype) - logp, advantages[:, None].to(logp.dtype)
    if completion_mask is not None:
        # Before the exponential, where padding's log-probabilities could overflow and make the gradient NaN.
        drift, advantage = drift.where(completion_mask != 0, 0), advantage.where(completion_mask != 0, 0)
    return beta * (drift.expm1() - drift) - advantage * (logp - logp.detach()).exp()
