import torch
from jaxtyping import Float
from torch import Tensor

from popcorn import Free, register_kernel
from popcorn.kernels.linear._products import RightFactor, product_sizes


@register_kernel(
    formula="beta * x + alpha * (a @ b)",
    inputs={"b": RightFactor()},
    options={"alpha": Free(probe=0.7), "beta": Free(probe=-1.3)},
    # Llama 3 8B's output projection and GPT-2's second MLP layer, each added to the residual stream.
    sizes=product_sizes(("inner", "cols"), (4096, 4096), (3072, 768)),
    rows="rows",
    widths=("inner", "cols"),
)
def addmm(
    x: Float[Tensor, "rows cols"],
    a: Float[Tensor, "rows inner"],
    b: Float[Tensor, "inner cols"],
    alpha: float = 1.0,
    beta: float = 1.0,
) -> Float[Tensor, "rows cols"]:
    """A matrix product added to `x`, in the dtype of `a`. As in torch, `beta=0` ignores even NaN in `x`."""
    return torch.addmm(x.to(a.dtype), a, b.to(a.dtype), alpha=alpha, beta=beta)
