from jaxtyping import Float
from torch import Tensor

from popcorn import register_kernel
from popcorn.kernels._precision import widened
from popcorn.kernels.norm import EPS, model_sizes


@register_kernel(
    formula="x / sqrt(sum(x^2) + eps)",
    options={"eps": EPS},
    # The heads of Qwen3-Next's gated delta net and of RWKV-7.
    sizes=model_sizes("hidden", (128, 64)),
    rows="...",
    follows_autocast=False,
)
def l2_norm(x: Float[Tensor, "... hidden"], eps: float = 1e-6) -> Float[Tensor, "... hidden"]:
    """Scales each row to unit length. `eps` is under the root, unlike in `torch.nn.functional.normalize`."""
    wide = widened(x)
    return (wide * (wide.square().sum(-1, keepdim=True) + eps).rsqrt()).to(x.dtype)
