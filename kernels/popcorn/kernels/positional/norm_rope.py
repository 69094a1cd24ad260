import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from popcorn import Free, Sizes, register_kernel
from popcorn.kernels._precision import widened
from popcorn.kernels.attention._declaring import heads
from popcorn.kernels.norm import EPS
from popcorn.kernels.positional import batch_and_seq
from popcorn.kernels.positional.rope import rope

_ROPE = rope.spec


@register_kernel(
    formula="rope(x / sqrt(mean(x^2) + eps) * (offset + its weight)), for each head x of q and k",
    inputs={param.name: param.domain for param in _ROPE.tensors if param.usually_frozen},
    options={"eps": EPS, "offset": Free(probe=1.0)},
    rules=_ROPE.rules,
    hard_values=_ROPE.hard_values,
    sizes=Sizes(
        # Qwen3 8B, Gemma 3 1B.
        models=[heads(32, 8, 128), heads(4, 1, 256)],
        lengths=lambda tokens: batch_and_seq(tokens) | {"cos_batch": 1},
        checks=_ROPE.sizes.checks,
        tokens=(1, 256, 4096, 16384),
    ),
    lengths=_ROPE.lengths,
    rows="seq",
    follows_autocast=False,
    reads_tables=True,
)
def norm_rope(
    q: Float[Tensor, "batch q_heads seq head_dim"],
    k: Float[Tensor, "batch kv_heads seq head_dim"],
    q_weight: Float[Tensor, "head_dim"],
    k_weight: Float[Tensor, "head_dim"],
    cos: Float[Tensor, "cos_batch seq head_dim"],
    sin: Float[Tensor, "cos_batch seq head_dim"],
    eps: float = 1e-6,
    offset: float = 0.0,
) -> tuple[Float[Tensor, "batch q_heads seq head_dim"], Float[Tensor, "batch kv_heads seq head_dim"]]:
    """An RMS norm of each head of the queries and keys, then `rope`, as in Qwen3 and Gemma 3."""

    def normed(x: Tensor, weight: Tensor) -> Tensor:
        return F.rms_norm(widened(x), [x.shape[-1]], None, eps) * (widened(weight) + offset)

    new_q, new_k = rope.reference(normed(q, q_weight), normed(k, k_weight), cos, sin)
    return new_q.to(q.dtype), new_k.to(k.dtype)
