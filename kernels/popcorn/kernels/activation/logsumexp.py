from jaxtyping import Float
from torch import Tensor

from popcorn import Logits, Sizes, register_kernel
from popcorn.kernels._precision import widened
from popcorn.kernels.linear_attention._stateful import TIMED_TOKENS
from popcorn.kernels.sequence._sequences import SCALE


@register_kernel(
    formula="log(sum(exp(scale * x)))",
    inputs={"x": Logits()},
    options={"scale": SCALE},
    # The vocabularies of Llama 2 and Llama 3.
    sizes=Sizes([{"hidden": 32000}, {"hidden": 128256}], checks={"widest": None}, tokens=TIMED_TOKENS),
    rows="rows",
    follows_autocast=False,
)
def logsumexp(x: Float[Tensor, "batch rows hidden"], scale: float | None = None) -> Float[Tensor, "batch rows"]:
    """The logarithm of a softmax's denominator."""
    return (widened(x) if scale is None else widened(x) * scale).logsumexp(-1).to(x.dtype)
