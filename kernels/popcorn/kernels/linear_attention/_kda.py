"""The forget gate of Kimi Delta Attention."""

import torch.nn.functional as F
from torch import Tensor

from popcorn import Parameter, Switch, Uniform, Use
from popcorn.kernels._precision import widened

LOWER_BOUND = Switch(off=None, on=-5.0, probe=-1.7, high=0.0)
# The rates start between 1 and 16.
PARAMETERS = {"A_log": Uniform(0.0, 2.77), "dt_bias": Parameter(mean=-1.0)}
USES = [Use({"dt_bias": True}, float32=("A_log", "dt_bias"))]


def models(width: str) -> list[dict[str, int]]:
    """Kimi Linear 48B."""
    return [{"heads": 32, width: 128}]


def log_decay(g: Tensor, A_log: Tensor, dt_bias: Tensor | None, lower_bound: float | None) -> Tensor:
    step = widened(g) if dt_bias is None else widened(g) + dt_bias.reshape(g.shape[2:])
    rate = widened(A_log).exp()[:, None]
    return -rate * F.softplus(step) if lower_bound is None else lower_bound * (rate * step).sigmoid()
