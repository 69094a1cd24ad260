"""A linear memory that learns, as it reads, to predict v - k from k through a layer norm."""

import sys

from torch import Tensor

from popcorn import Choice, Free, Parameter, Uniform
from popcorn.declare.spec import Dims
from popcorn.kernels._gates import UnitVectors

EPS = Free(probe=0.1, low=sys.float_info.min)
MINI_BATCH = Choice((16, 32))
LEARNING_RATE = Uniform(0.001, 0.02)
MEMORY_INPUTS = {"q": UnitVectors(), "k": UnitVectors(), "b": Parameter(mean=0.0)}
# TTT-Linear 1.3B.
MODELS: list[Dims] = [{"heads": 32, "head_dim": 64}]
# Each ends inside a mini-batch, after at least one whole one.
CHECKS: dict[str, Dims] = {
    "aligned": {"heads": 2, "head_dim": 48, "batch": 2, "seq": 37},
    "odd": {"heads": 3, "head_dim": 17, "batch": 2, "seq": 37},
    "broad": {"heads": 1, "head_dim": 128, "batch": 1, "seq": 83},
}


def standardised(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """`x` at mean 0 and deviation 1, and the deviation that it had."""
    centred = x - x.mean(-1, keepdim=True)
    deviation = (centred.square().mean(-1, keepdim=True) + eps).sqrt()
    return centred / deviation, deviation


def loss_terms(prediction: Tensor, target: Tensor, w: Tensor, b: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """The gradient of |layer_norm(prediction) - target|^2 / 2 is (pull - absorbed) / deviation. Returns those three."""
    normal, deviation = standardised(prediction, eps)
    pull = (normal * w + b - target) * w
    return pull, pull.mean(-1, keepdim=True) + normal * (pull * normal).mean(-1, keepdim=True), deviation


def with_own_norm(output: Tensor, w: Tensor, b: Tensor, eps: float) -> Tensor:
    return output + standardised(output, eps)[0] * w + b
