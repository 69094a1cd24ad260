"""What the losses between two distributions share."""

import math
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import Tensor

from popcorn import Domain, Free, Sizes
from popcorn.declare.domains import Request
from popcorn.declare.spec import FAR, Arguments
from popcorn.kernels.loss import VOCABULARIES

Reduction = Literal["mean", "sum", "batchmean", "none"]

# No row can be taken out of these sums, so the judge holds a whole case in float64, and long ones would not fit.
TOKENS = (16, 256, 2048)
SIZES = Sizes(
    models=[{"vocab": size} for size in VOCABULARIES[:2]],
    checks={"widest": None, "far": {"tokens": FAR}},
    tokens=TOKENS,
)
BETA = Free(probe=0.2, low=0.0, high=1.0)


@dataclass(frozen=True)
class Distribution(Domain):
    """Probabilities along the last axis, or with `log` their logarithms. A string names the option that decides."""

    log: bool | str

    def draw(self, request: Request) -> Tensor:
        scores = request.empty(torch.float32).normal_(0, 2, generator=request.generator())
        log = request.options[self.log] if isinstance(self.log, str) else self.log
        return (scores.log_softmax(-1) if log else scores.softmax(-1)).to(request.dtype)


@dataclass(frozen=True)
class Target(Distribution):
    usually_frozen: ClassVar[bool] = True


def _forward_kl(arguments: Arguments) -> Arguments:
    return {"beta": 0.0}


def _reverse_kl(arguments: Arguments) -> Arguments:
    return {"beta": 1.0}


ENDS_OF_BETA = {"beta=0": _forward_kl, "beta=1": _reverse_kl}


def reduced(losses: Tensor, reduction: str) -> Tensor:
    if reduction == "none":
        return losses
    if reduction == "mean":
        return losses.mean()
    return losses.sum() if reduction == "sum" else losses.sum() / losses.shape[0]


def jensen_shannon(student: Tensor, teacher: Tensor, beta: float) -> Tensor:
    """Of log-probabilities, as a mean over tokens."""

    def kl(one: Tensor, other: Tensor) -> Tensor:
        return reduced(one.exp() * (one - other), "batchmean")

    if beta == 0:
        return kl(teacher, student)
    if beta == 1:
        return kl(student, teacher)
    mixture = torch.logaddexp(teacher + math.log(beta), student + math.log(1 - beta))
    return beta * kl(teacher, mixture) + (1 - beta) * kl(student, mixture)
