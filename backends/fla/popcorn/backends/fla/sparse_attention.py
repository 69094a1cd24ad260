"""FLA's native sparse attention."""

from torch import Tensor

from fla.ops.attn.parallel import parallel_attn
from fla.ops.nsa import parallel_nsa
from fla.ops.nsa.compression import parallel_nsa_compression
from popcorn.kernels._adapting import first_order
from popcorn.kernels.attention._fusing import attention_call
from popcorn.kernels.linear_attention._scan import no_autocast


@attention_call
def nsa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g_cmp: Tensor,
    g_slc: Tensor,
    g_swa: Tensor,
    block_count: int,
    block_size: int,
    window_size: int,
    softmax_scale: float | None,
) -> Tensor:
    with no_autocast(q):
        blocks = {"block_counts": block_count, "block_size": block_size}
        output = parallel_nsa(q, k, v, g_cmp, g_slc, **blocks, scale=softmax_scale)
        if window_size:
            # For its window `parallel_nsa` needs FlashAttention-2's package, so FLA's own windowed kernel stands in.
            window = parallel_attn(q, k, v, scale=softmax_scale, window_size=window_size)
            output = output.addcmul(window, g_swa[..., None])
    return first_order(output).to(q.dtype)


@attention_call
def nsa_compression(
    q: Tensor, k: Tensor, v: Tensor, block_size: int, softmax_scale: float | None
) -> tuple[Tensor, Tensor]:
    output, logsumexp = parallel_nsa_compression(q, k, v, TK=q.shape[1], block_size=block_size, scale=softmax_scale)
    return first_order(output), logsumexp.detach()
