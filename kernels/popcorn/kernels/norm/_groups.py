"""What the ops that normalise groups of channels share."""

import torch.nn.functional as F
from torch import Tensor

from popcorn import Choice, Rule
from popcorn.declare.spec import Dims, Use

NUM_GROUPS = Choice((1, 4, 32))
WHOLE_GROUPS = Rule(
    "num_groups",
    "a positive divisor of channels",
    lambda dims: dims["num_groups"] > 0 and dims["channels"] % dims["num_groups"] == 0,
)
# RWKV-6 1.6B normalises each of its 32 heads.
BY_HEAD = Use({"num_groups": 32}, tokens=(16, 4096))


def whole_groups(dims: Dims) -> Dims:
    return {"channels": dims["channels"] + -dims["channels"] % dims["num_groups"]}


def normalised_groups(x: Tensor, weight: Tensor, bias: Tensor | None, num_groups: int, eps: float) -> Tensor:
    width = x.shape[-1] // num_groups
    y = F.layer_norm(x.unflatten(-1, (num_groups, width)), (width,), eps=eps).flatten(-2) * weight
    return y if bias is None else y + bias
