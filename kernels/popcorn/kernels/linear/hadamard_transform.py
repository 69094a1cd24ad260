import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from popcorn import Sizes, register_kernel
from popcorn.kernels._precision import widened


@register_kernel(
    formula="scale * x @ H, H[i, j] = (-1)^popcount(i & j)",
    sizes=Sizes(
        # The rotations that come before quantising Llama 2 7B: its residual stream, and a head.
        models=[{"hadamard_dim": 4096}, {"hadamard_dim": 128}],
        checks={"long": {"hadamard_dim": 128}, **dict.fromkeys(("wide", "wide-odd", "widest"))},
    ),
    rows="...",
    follows_autocast=False,
)
def hadamard_transform(x: Float[Tensor, "... hadamard_dim"], scale: float = 1.0) -> Float[Tensor, "... hadamard_dim"]:
    """The unnormalised Walsh-Hadamard transform. A width is padded with zeros to a power of two, then cut back."""
    width, stages = x.shape[-1], 0
    while 2**stages < width:
        stages += 1
    y = F.pad(widened(x), (0, 2**stages - width))
    for _ in range(stages):
        even, odd = y.unflatten(-1, (2 ** (stages - 1), 2)).unbind(-1)
        y = torch.cat((even + odd, even - odd), -1)
    return (y[..., :width] * scale).to(x.dtype)
