from jaxtyping import Float, Float32
from torch import Tensor

from popcorn import Rule, Sizes, register_kernel
from popcorn.declare.spec import Dims
from popcorn.kernels._precision import widened
from popcorn.kernels.attention._compressed import BLOCK_SIZE, finished_blocks, past_two_blocks
from popcorn.kernels.attention._declaring import GROUPS, HAS_WIDTH, NO_WIDE_ROWS, QKV, ROUNDED, SCALE
from popcorn.kernels.attention._scores import masked, products, softmax_over, weighted_sum
from popcorn.kernels.linear_attention._scan import no_autocast
from popcorn.kernels.linear_attention._stateful import scale_for


def _heads(q_heads: int, kv_heads: int, key_dim: int, value_dim: int) -> dict[str, int]:
    return {"q_heads": q_heads, "kv_heads": kv_heads, "key_dim": key_dim, "value_dim": value_dim}


def _blocks(dims: Dims) -> int:
    return (dims["seq"] + dims["block_size"] - 1) // dims["block_size"]


@register_kernel(
    formula="softmax(scale * q_i . k_c, for (c + 1) * block_size <= i + 1) v, and the logsumexp of those scores",
    inputs=QKV,
    options={"block_size": BLOCK_SIZE, "softmax_scale": SCALE},
    sized_by=["block_size"],
    rules=[GROUPS, HAS_WIDTH, Rule("k", "blocks = ceil(seq / block_size)", lambda d: d["blocks"] == _blocks(d))],
    # FLA's NSA model, and the NSA paper's.
    sizes=Sizes(
        [_heads(64, 4, 32, 32), _heads(64, 4, 192, 128)],
        lambda tokens: past_two_blocks(tokens) | {"blocks": 1},
        {
            "aligned": _heads(32, 2, 48, 40) | {"batch": 2, "seq": 1100},
            "odd": _heads(16, 1, 17, 19) | {"batch": 2, "seq": 1100},
            # More blocks than a kernel reads at once.
            "long": _heads(16, 1, 32, 32) | {"batch": 1, "seq": 4300},
            "broad": None,
            "many": None,
            **NO_WIDE_ROWS,
        },
        tokens=(1024, 8192),
        fit=lambda dims: {"blocks": _blocks(dims)},
    ),
    lengths=("batch", "seq", "blocks"),
    rows="batch",
    follows_autocast=False,
    slack=ROUNDED,
)
def nsa_compression(
    q: Float[Tensor, "batch seq q_heads key_dim"],
    k: Float[Tensor, "batch blocks kv_heads key_dim"],
    v: Float[Tensor, "batch blocks kv_heads value_dim"],
    block_size: int = 64,
    softmax_scale: float | None = None,
) -> tuple[Float[Tensor, "batch seq q_heads value_dim"], Float32[Tensor, "batch seq q_heads"]]:
    """Attention over one key and value for each finished block of tokens.

    The second result, the scores' logsumexp, has no gradient. Both are zero until the first block is finished.
    """
    seen = finished_blocks(0, q.shape[1], k.shape[1], block_size, q.device)
    with no_autocast(q):
        scores = products(widened(q), widened(k)) * scale_for(softmax_scale, q)
        output = weighted_sum(softmax_over(scores, seen), widened(v))
        logsumexp = masked(scores.detach(), seen).logsumexp(-1).where(seen.any(-1), 0)
    return output.to(q.dtype).contiguous(), logsumexp.transpose(1, 2).contiguous()
