from jaxtyping import Float
from torch import Tensor

from popcorn import register_kernel
from popcorn.kernels._precision import widened
from popcorn.kernels.linear_attention._rwkv import OVER_HIDDEN


@register_kernel(formula="hidden_states + delta * x, for x in xr, xw, xk, xv, xa and xg", **OVER_HIDDEN)
def rwkv7_addcmul(
    hidden_states: Float[Tensor, "batch seq hidden"],
    delta: Float[Tensor, "batch seq hidden"],
    xr: Float[Tensor, "1 1 hidden"],
    xw: Float[Tensor, "1 1 hidden"],
    xk: Float[Tensor, "1 1 hidden"],
    xv: Float[Tensor, "1 1 hidden"],
    xa: Float[Tensor, "1 1 hidden"],
    xg: Float[Tensor, "1 1 hidden"] | None = None,
) -> tuple[
    Float[Tensor, "batch seq hidden"],
    Float[Tensor, "batch seq hidden"],
    Float[Tensor, "batch seq hidden"],
    Float[Tensor, "batch seq hidden"],
    Float[Tensor, "batch seq hidden"],
    Float[Tensor, "batch seq hidden"] | None,
]:
    """Mixes each token with the one before it, once for each of RWKV-7's projections. `delta` is its token_shift."""
    start, step = widened(hidden_states), widened(delta)

    def mixed(share: Tensor) -> Tensor:
        return start.addcmul(step, share).to(hidden_states.dtype)

    return mixed(xr), mixed(xw), mixed(xk), mixed(xv), mixed(xa), None if xg is None else mixed(xg)
