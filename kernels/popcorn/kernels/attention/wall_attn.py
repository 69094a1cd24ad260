import torch
from jaxtyping import Float
from torch import Tensor

from popcorn import Parameter, Sizes, Use, register_kernel
from popcorn.kernels._gates import LogDecay
from popcorn.kernels._precision import widened
from popcorn.kernels.attention._declaring import (
    CHECKS,
    GROUPS,
    HAS_WIDTH,
    QKV,
    ROUNDED,
    SCALE,
    WINDOW,
    heads,
    sequences,
)
from popcorn.kernels.attention._scores import forgotten, in_blocks, masked, products, shared, visible, weighted_sum
from popcorn.kernels.linear_attention._stateful import scale_for

# Within a block of queries, every pair of tokens has a decay for each feature.
BLOCK = 64


def _decayed_products(q: Tensor, k: Tensor, total: Tensor, start: int, end: int) -> Tensor:
    """`total` is the running sum of g. No exponent is above 0, so strong decay cannot overflow."""
    q, own = q[:, start:end], total[:, start:end]
    seen = visible(end - start, end - start, q.device)[..., None, None]
    decay = (own[:, :, None] - own[:, None]).where(seen, 0).exp()
    near = (q[:, :, None] * k[:, None, start:end] * decay).sum(-1).permute(0, 3, 1, 2)
    if start == 0:
        return near
    # An earlier key decays up to the block's start, and then on to the query.
    edge = own[:, :1]
    return torch.cat((products(q * (own - edge).exp(), k[:, :start] * (edge - total[:, :start]).exp()), near), -1)


@register_kernel(
    formula="softmax(scale * q_i . (k_j * exp(g_(j+1) + ... + g_i)) + g_scalar_(j+1) + ... + g_scalar_i, sink_bias) v",
    inputs={**QKV, "g": LogDecay(), "g_scalar": LogDecay(), "sink_bias": Parameter()},
    options={"softmax_scale": SCALE, "window_size": WINDOW},
    rules=[GROUPS, HAS_WIDTH],
    # FLA's Wall Transformer.
    sizes=Sizes(
        [heads(32, 32, 64)],
        lambda tokens: sequences(tokens, 2048),
        CHECKS,
        tokens=(1024, 4096),
        uses=[Use({}, ("g",)), Use({"g_scalar": True}, ("g", "g_scalar"))],
    ),
    lengths=("batch", "seq"),
    widths=("head_dim",),
    rows="batch",
    follows_autocast=False,
    slack=ROUNDED,
)
def wall_attn(
    q: Float[Tensor, "batch seq q_heads head_dim"],
    k: Float[Tensor, "batch seq kv_heads head_dim"],
    v: Float[Tensor, "batch seq kv_heads head_dim"],
    g: Float[Tensor, "batch seq q_heads head_dim"],
    g_scalar: Float[Tensor, "batch seq q_heads"] | None = None,
    sink_bias: Float[Tensor, "q_heads"] | None = None,
    softmax_scale: float | None = None,
    window_size: int | None = None,
) -> Float[Tensor, "batch seq q_heads head_dim"]:
    """Causal attention in which each feature of a key fades by a gate of its own, whose logarithm is `g`.

    `g_scalar` is the gate of `forgetting_attn`, and `sink_bias` the score of an extra key whose value is zero.
    """
    dtype, scale = q.dtype, scale_for(softmax_scale, q)
    q, k, v, total = widened(q), widened(k), widened(v), widened(g).cumsum(1)
    k = shared(k, q.shape[2], axis=2)

    def part(start: int, end: int) -> Tensor:
        scores = _decayed_products(q, k, total, start, end) * scale
        if g_scalar is not None:
            scores = scores + forgotten(widened(g_scalar), start, end)
        scores = masked(scores, visible(end - start, end, q.device, window=window_size))
        if sink_bias is not None:
            scores = torch.cat((scores, widened(sink_bias)[:, None, None].expand(*scores.shape[:3], 1)), -1)
        return weighted_sum(scores.softmax(-1)[..., :end], v[:, :end])

    inputs = [tensor for tensor in (q, k, v, g_scalar, sink_bias) if tensor is not None]
    batch, seq, count, width = q.shape
    return in_blocks(part, inputs, batch * count * (seq + BLOCK * width), most=BLOCK).to(dtype).contiguous()
