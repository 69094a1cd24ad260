from dataclasses import dataclass
from typing import ClassVar

import torch
from jaxtyping import Float
from torch import Tensor

from popcorn import Domain, Rule, Sizes, Use, register_kernel
from popcorn.declare.domains import Request
from popcorn.kernels._precision import widened
from popcorn.kernels.attention._declaring import heads
from popcorn.kernels.positional import batch_and_seq
from popcorn.kernels.positional._heads import head_checks


@dataclass(frozen=True)
class _Rotations(Domain):
    """Random points on the unit circle."""

    usually_frozen: ClassVar[bool] = True

    def draw(self, request: Request) -> Tensor:
        points = request.empty(torch.float32).normal_(generator=request.generator())
        return torch.nn.functional.normalize(points, dim=-1).to(request.dtype)


@register_kernel(
    formula="(x1 + i x2) * (cos + i sin), for neighbours (x1, x2) in q and k, and (cos, sin) in freqs",
    inputs={"freqs": _Rotations()},
    rules=[Rule("q", "an even head_dim", lambda dims: dims["head_dim"] % 2 == 0)],
    sizes=Sizes(
        # Llama 4 Scout and Maverick.
        models=[heads(40, 8, 128)],
        lengths=batch_and_seq,
        checks=head_checks(aligned=80, odd=18),
        uses=[Use({}, float32=("freqs",), tokens=(1, 4096))],
    ),
    lengths=("batch", "seq"),
    rows="seq",
    follows_autocast=False,
    reads_tables=True,
)
def llama4_rope(
    q: Float[Tensor, "batch seq q_heads head_dim"],
    k: Float[Tensor, "batch seq kv_heads head_dim"],
    freqs: Float[Tensor, "seq head_dim//2 2"],
) -> tuple[Float[Tensor, "batch seq q_heads head_dim"], Float[Tensor, "batch seq kv_heads head_dim"]]:
    """Rotates neighbouring pairs as Llama 4 does. `freqs` is `torch.view_as_real` of its complex table."""
    cos, sin = freqs[:, None].unbind(-1)

    def rotated(x: Tensor) -> Tensor:
        real, imaginary = widened(x).unflatten(-1, (x.shape[-1] // 2, 2)).unbind(-1)
        return torch.stack((real * cos - imaginary * sin, real * sin + imaginary * cos), -1).flatten(-2).to(x.dtype)

    return rotated(q), rotated(k)
