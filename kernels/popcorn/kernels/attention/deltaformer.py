import torch
from jaxtyping import Float
from torch import Tensor

from popcorn import Sizes, Use, register_kernel
from popcorn.kernels._gates import Fraction
from popcorn.kernels._precision import widened
from popcorn.kernels.attention._declaring import HAS_WIDTH, NO_WIDE_ROWS, QKV, like_q, sequences
from popcorn.kernels.attention._scores import in_blocks, products, softmax_over, visible, weighted_sum
from popcorn.kernels.linear_attention._stateful import CHUNKED


@register_kernel(
    formula="u_i = v_i - beta_i * softmax(q_i . k_j / sqrt(head_dim), for j < i) u, o = causal attn(q, k, u)",
    inputs={**QKV, "beta": Fraction()},
    rules=[HAS_WIDTH],
    # FLA's DeltaFormer.
    sizes=Sizes(
        [{"heads": 8, "head_dim": 256}],
        lambda tokens: sequences(tokens, 2048),
        {
            # It crosses a chunk of 512 tokens.
            "aligned": {"heads": 3, "head_dim": 64, "batch": 2, "seq": 550},
            "odd": {"heads": 3, "head_dim": 17, "batch": 2, "seq": 150},
            "long": {"heads": 1, "head_dim": 32, "batch": 1, "seq": 1100},
            "broad": {"heads": 2, "head_dim": 256, "batch": 1, "seq": 150},
            "many": None,
            **NO_WIDE_ROWS,
        },
        tokens=(1024, 8192),
        uses=[Use({"beta": True}, tokens=(8192,)), Use({"beta": True}, ("beta",))],
    ),
    lengths=("batch", "seq"),
    widths=("head_dim",),
    rows="batch",
    follows_autocast=False,
    slack=CHUNKED,
    empty_results=like_q,
)
def deltaformer(
    q: Float[Tensor, "batch seq heads head_dim"],
    k: Float[Tensor, "batch seq heads head_dim"],
    v: Float[Tensor, "batch seq heads head_dim"],
    beta: Float[Tensor, "batch seq heads"] | None = None,
) -> Float[Tensor, "batch seq heads head_dim"]:
    """Causal attention over values from which each token has first taken `beta` times what it already recalls."""
    dtype, (_, seq, count, width) = q.dtype, q.shape
    q, k, v = map(widened, (q, k, v))

    def part(start: int, end: int) -> Tensor:
        scores, seen = products(q[start:end], k[start:end]) * width**-0.5, visible(seq, seq, q.device)
        recalled = softmax_over(scores, seen.tril(-1))
        if beta is not None:
            recalled = recalled * beta[start:end].transpose(1, 2)[..., None]
        u = torch.linalg.solve_triangular(recalled, v[start:end].transpose(1, 2), upper=False, unitriangular=True)
        return weighted_sum(softmax_over(scores, seen), u.transpose(1, 2))

    inputs = [tensor for tensor in (q, k, v, beta) if tensor is not None]
    return in_blocks(part, inputs, count * seq * seq, axis=0).to(dtype).contiguous()
