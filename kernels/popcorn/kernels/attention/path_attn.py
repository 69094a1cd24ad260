import torch
from jaxtyping import Float
from torch import Tensor

from popcorn import Sizes, Uniform, Use, register_kernel
from popcorn.kernels._gates import LogDecay, UnitVectors
from popcorn.kernels._precision import widened
from popcorn.kernels.attention._declaring import (
    CHECKS,
    GROUPS,
    HAS_WIDTH,
    QKV,
    SCALE,
    heads,
    like_q,
    sequences,
)
from popcorn.kernels.attention._scores import (
    forgotten,
    in_blocks,
    products,
    shared,
    softmax_over,
    visible,
    weighted_sum,
)
from popcorn.kernels.linear_attention._stateful import CHUNKED, scale_for


def _reflected_products(q: Tensor, k: Tensor, w: Tensor, beta: Tensor) -> Tensor:
    """Token t takes `taken[t, j] * w_t` from key j as it then is. Those amounts obey a triangular system."""
    scaled = w * beta[..., None]
    earlier = products(scaled, w).tril(-1)
    taken = torch.linalg.solve_triangular(earlier, products(scaled, k).tril(-1), upper=False, unitriangular=True)
    return products(q, k) - products(q, w).tril() @ shared(taken, q.shape[2])


@register_kernel(
    formula="softmax(scale * (q_i . H_i ... H_(j+1) k_j + g_(j+1) + ... + g_i), for j <= i) v, H = I - beta w w^T",
    inputs={**QKV, "w": UnitVectors(), "beta": Uniform(0.0, 2.0), "g": LogDecay(memory=2.0)},
    options={"softmax_scale": SCALE},
    rules=[GROUPS, HAS_WIDTH],
    # FLA's PaTH attention model.
    sizes=Sizes(
        [heads(32, 32, 64)],
        lambda tokens: sequences(tokens, 1024),
        {**CHECKS, "aligned": heads(6, 2, 64) | {"batch": 2, "seq": 150}, "broad": heads(4, 2, 128) | {"seq": 150}},
        tokens=(1024, 4096),
        uses=[Use({}, ("w", "beta")), Use({"g": True}, ("w", "beta", "g"))],
    ),
    lengths=("batch", "seq"),
    widths=("head_dim",),
    rows="batch",
    follows_autocast=False,
    slack=CHUNKED,
    empty_results=like_q,
)
def path_attn(
    q: Float[Tensor, "batch seq q_heads head_dim"],
    k: Float[Tensor, "batch seq kv_heads head_dim"],
    v: Float[Tensor, "batch seq kv_heads head_dim"],
    w: Float[Tensor, "batch seq kv_heads head_dim"],
    beta: Float[Tensor, "batch seq kv_heads"],
    g: Float[Tensor, "batch seq q_heads"] | None = None,
    softmax_scale: float | None = None,
) -> Float[Tensor, "batch seq q_heads head_dim"]:
    """Causal attention in which each token reflects the earlier keys along its `w`. The scale multiplies `g` too."""
    dtype, scale, seq = q.dtype, scale_for(softmax_scale, q), q.shape[1]
    q, k, v, w, beta = map(widened, (q, k, v, w, beta))

    def part(start: int, end: int) -> Tensor:
        scores = _reflected_products(q[start:end], k[start:end], w[start:end], beta[start:end])
        if g is not None:
            scores = scores + forgotten(widened(g[start:end]), 0, seq)
        return weighted_sum(softmax_over(scores * scale, visible(seq, seq, q.device)), v[start:end])

    inputs = [tensor for tensor in (q, k, v, w, beta, g) if tensor is not None]
    return in_blocks(part, inputs, q.shape[2] * seq * seq, axis=0).to(dtype).contiguous()
