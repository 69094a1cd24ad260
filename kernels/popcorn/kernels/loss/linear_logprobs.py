from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from popcorn import Defaulted, Domain, Free, Parameter, Projection, Sizes, register_kernel
from popcorn.declare.domains import Activation, Request
from popcorn.declare.spec import Arguments
from popcorn.kernels._precision import widened
from popcorn.kernels.loss import LABELS, POSITIVE

PerToken = Float[Tensor, "..."]


@dataclass(frozen=True)
class _ExactForTheTop(Domain):
    """`usual`, unless the top token is asked for. One rounding can change that, so then the values are few multiples
    of `step`, whose logits are exact in every dtype and often tie.
    """

    usual: Domain
    step: float
    most: int
    per_row: int | None = None

    def draw(self, request: Request) -> Tensor:
        if not request.options["return_stats"]:
            return self.usual.draw(request)
        values = request.empty().random_(-self.most, self.most + 1, generator=request.generator())
        if self.per_row is not None and self.per_row < request.shape[-1]:
            values *= request.empty().bernoulli_(self.per_row / request.shape[-1], generator=request.generator("kept"))
        return values.mul_(self.step)

    def hard_values(self, tensor: Tensor, options: Mapping[str, Any]) -> dict[str, Tensor]:
        values = self.usual.hard_values(tensor, options)
        return {name: each for name, each in values.items() if name == "some zeros" or not options["return_stats"]}

    def varied(self, tensor: Tensor) -> Tensor:
        return -tensor.roll(1, 0)


def _scaled(arguments: Arguments, factor: float) -> Arguments:
    return {name: arguments[name] * factor for name in ("x", "bias") if arguments[name] is not None}


def _tiny_logits(arguments: Arguments) -> Arguments:
    return _scaled(arguments, 2**-13)


def _large_logits(arguments: Arguments) -> Arguments:
    return _scaled(arguments, 64)


def _large_capped_logits(arguments: Arguments) -> Arguments:
    return _scaled(arguments, 16) | {"softcap": 30.0}


def _banned_tokens(arguments: Arguments) -> Arguments:
    if arguments["bias"] is None:
        return {}
    allowed = torch.arange(len(arguments["bias"]), device=arguments["bias"].device) % 3 == 0
    allowed[arguments["labels"].flatten().long().clamp(0, len(allowed) - 1)] = True
    return {"bias": arguments["bias"].where(allowed, -torch.inf)}


def _head(hidden: int, vocab: int) -> dict[str, int]:
    return {"hidden": hidden, "vocab": vocab}


@register_kernel(
    formula="log_softmax(z)[label], z = softcap * tanh(logit_scale * (x @ weight.T + bias) / softcap) / temperature",
    inputs={
        "x": _ExactForTheTop(Activation(), step=1.0, most=2),
        "weight": _ExactForTheTop(Projection(gain=2.0), step=0.25, most=1, per_row=48),
        "labels": LABELS,
        "bias": _ExactForTheTop(Parameter(mean=0.0), step=0.25, most=4),
    },
    options={
        "ignore_index": Free(probe=0),
        "temperature": Free(probe=1.7, low=POSITIVE),
        "softcap": Defaulted(off=None, on=30.0, probe=2.5, low=POSITIVE),
        "logit_scale": Free(probe=0.6, low=POSITIVE),
    },
    hard_values={
        "logits near 1e-4": _tiny_logits,
        "logits spread to 500": _large_logits,
        "logits far past a soft cap": _large_capped_logits,
        "a bias of -inf for most tokens": _banned_tokens,
    },
    sizes=Sizes(
        # Llama 3.2 1B, Llama 2 7B.
        models=[_head(2048, 128256), _head(4096, 32000)],
        checks={
            "aligned": _head(40, 328),
            "odd": _head(40, 17),
            "long": _head(24, 136),
            "broad": _head(17, 1031),
            "wide": _head(8, 102400),
            "wide-odd": _head(8, 65537),
            "widest": None,
            "many": _head(16, 64),
        },
        scratch=("...", "vocab"),
        tokens=(256, 4096),
    ),
    rows="...",
)
def linear_logprobs(
    x: Float[Tensor, "... hidden"],
    weight: Float[Tensor, "vocab hidden"],
    labels: Int[Tensor, "..."],
    bias: Float[Tensor, "vocab"] | None = None,
    ignore_index: int = -100,
    temperature: float = 1.0,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    return_stats: bool = False,
) -> PerToken | tuple[PerToken, PerToken, Int[Tensor, "..."], PerToken, PerToken]:
    """Each label's log-probability, 0 if ignored; on request also the entropy, top token, mean and logsumexp."""
    dtype = torch.promote_types(x.dtype, weight.dtype)
    logits = widened(F.linear(x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)))
    scores = logits * logit_scale
    scores = (scores if softcap is None else softcap * torch.tanh(scores / softcap)) / temperature
    every, ignored = scores.log_softmax(-1), labels == ignore_index
    chosen = every.gather(-1, labels.long().masked_fill(ignored, 0)[..., None])[..., 0].masked_fill(ignored, 0.0)
    if not return_stats:
        return chosen
    # A token that cannot occur adds 0, not 0 * -inf.
    entropy = -(every.exp() * every.clamp_min(-1e4)).sum(-1)
    return chosen, entropy, logits.argmax(-1), scores.mean(-1), scores.logsumexp(-1)
