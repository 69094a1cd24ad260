from jaxtyping import Float
from torch import Tensor

from popcorn import Rule, register_kernel
from popcorn.declare.spec import Dims
from popcorn.kernels.linear_attention._kda import LOWER_BOUND, PARAMETERS, USES, log_decay, models
from popcorn.kernels.sequence._sequences import head_checks, sequence_sizes


def _gate_dim(dims: Dims) -> int:
    return dims["heads"] * dims["key_dim"]


@register_kernel(
    formula="-exp(A_log) * softplus(g + dt_bias), or lower_bound * sigmoid(exp(A_log) * (g + dt_bias))",
    inputs=PARAMETERS,
    options={"lower_bound": LOWER_BOUND},
    rules=[Rule("dt_bias", "heads * key_dim elements", lambda d: d.get("gate_dim", _gate_dim(d)) == _gate_dim(d))],
    sizes=sequence_sizes(
        models("key_dim"), head_checks("key_dim"), fit=lambda dims: {"gate_dim": _gate_dim(dims)}, uses=USES
    ),
    lengths=("batch", "seq"),
    widths=("key_dim",),
    rows="batch",
    follows_autocast=False,
)
def kda_gate(
    g: Float[Tensor, "batch seq heads key_dim"],
    A_log: Float[Tensor, "heads"],
    dt_bias: Float[Tensor, "gate_dim"] | None = None,
    lower_bound: float | None = None,
) -> Float[Tensor, "batch seq heads key_dim"]:
    """The logarithm of Kimi Delta Attention's forget gate, in at least float32."""
    return log_decay(g, A_log, dt_bias, lower_bound)
