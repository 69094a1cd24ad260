from jaxtyping import Float
from torch import Tensor

from popcorn import Sizes, Use, register_kernel
from popcorn.kernels._gates import LogDecay
from popcorn.kernels._precision import widened
from popcorn.kernels.attention._declaring import (
    CHECKS,
    GROUPS,
    HAS_WIDTH,
    QKV,
    ROUNDED,
    SCALE,
    heads,
    like_q,
    sequences,
)
from popcorn.kernels.attention._scores import forgotten, in_blocks, products, softmax_over, visible, weighted_sum
from popcorn.kernels.linear_attention._stateful import scale_for


@register_kernel(
    formula="softmax(scale * q_i . k_j + g_(j+1) + ... + g_i, for j <= i) v",
    inputs={**QKV, "g": LogDecay()},
    options={"softmax_scale": SCALE},
    rules=[GROUPS, HAS_WIDTH],
    # FLA's Forgetting Transformer.
    sizes=Sizes([heads(32, 32, 64)], sequences, CHECKS, tokens=(1024, 8192), uses=[Use({}, ("g",))]),
    lengths=("batch", "seq"),
    widths=("head_dim",),
    rows="batch",
    follows_autocast=False,
    slack=ROUNDED,
    empty_results=like_q,
)
def forgetting_attn(
    q: Float[Tensor, "batch seq q_heads head_dim"],
    k: Float[Tensor, "batch seq kv_heads head_dim"],
    v: Float[Tensor, "batch seq kv_heads head_dim"],
    g: Float[Tensor, "batch seq q_heads"],
    softmax_scale: float | None = None,
) -> Float[Tensor, "batch seq q_heads head_dim"]:
    """Causal attention in which a key's weight fades by each later token's forget gate, whose logarithm is `g`."""
    dtype, scale = q.dtype, scale_for(softmax_scale, q)
    q, k, v, g = map(widened, (q, k, v, g))

    def part(start: int, end: int) -> Tensor:
        scores = products(q[:, start:end], k[:, :end]) * scale + forgotten(g, start, end)
        return weighted_sum(softmax_over(scores, visible(end - start, end, q.device)), v[:, :end])

    return in_blocks(part, (q, k, v, g), g.numel()).to(dtype).contiguous()
