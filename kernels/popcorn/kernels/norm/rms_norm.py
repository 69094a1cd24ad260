import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from popcorn import Use, register_kernel
from popcorn.kernels.norm import EPS, model_sizes, working_dtype

# On the stream, or on a branch or its heads. Gemma's scale is in float32.
_USES = [Use({}, kept, mixed_at=("aligned",), projected=x) for x in ((), ("x",)) for kept in ((), ("weight",))]
# torch fuses only equal dtypes, so its time with those says little about these.
_USES.append(Use({}, ("weight",), tokens=(16, 1024, 4096, 16384)))


@register_kernel(
    formula="x / sqrt(mean(x^2) + eps) * weight + bias",
    options={"eps": EPS},
    sizes=model_sizes("normalized_shape", uses=_USES),
    rows="...",
    follows_autocast=False,
)
def rms_norm(
    x: Float[Tensor, "... normalized_shape"],
    weight: Float[Tensor, "normalized_shape"],
    bias: Float[Tensor, "normalized_shape"] | None = None,
    eps: float = 1e-6,
) -> Float[Tensor, "... normalized_shape"]:
    """Root-mean-square normalisation."""
    dtype = working_dtype(x, weight, bias)
    y = F.rms_norm(x.to(dtype), list(weight.shape), weight.to(dtype), eps)
    return (y if bias is None else y + bias).to(x.dtype)
