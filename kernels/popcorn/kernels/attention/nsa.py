import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from popcorn import Choice, Rule, Sizes, Switch, Use, register_kernel
from popcorn.kernels._gates import Fraction
from popcorn.kernels._precision import widened
from popcorn.kernels.attention._compressed import BLOCK_SIZE, finished_blocks, past_two_blocks
from popcorn.kernels.attention._declaring import (
    GROUPS,
    HAS_WIDTH,
    LONGEST,
    NO_WIDE_ROWS,
    QKV,
    ROUNDED,
    SCALE,
    heads,
    like_q,
)
from popcorn.kernels.attention._scores import in_blocks, products, shared, softmax_over, visible, weighted_sum
from popcorn.kernels.linear_attention._stateful import scale_for


def _block_means(tensor: Tensor, block_size: int) -> Tensor:
    """No query sees an unfinished block's mean, so that block is filled with its last token."""
    seq, device = tensor.shape[1], tensor.device
    starts = torch.arange((seq + block_size - 1) // block_size, device=device) * block_size
    return tensor[:, (starts[:, None] + torch.arange(block_size, device=device)).clamp_max(seq - 1)].mean(2)


def _chosen_blocks(importance: Tensor, own: Tensor, count: int) -> Tensor:
    """Marks the `count` blocks that each query reads. `own` is the block that it stands in."""
    blocks = torch.arange(importance.shape[-1], device=own.device)
    always = (blocks == 0) | (blocks == own[:, None]) | (blocks == own[:, None] - 1)
    importance = importance.masked_fill(always, torch.inf).masked_fill(blocks > own[:, None], -1)
    # The padding is what is chosen where there are too few blocks.
    importance = F.pad(importance, (0, count), value=-1)
    return torch.zeros_like(importance, dtype=torch.bool).scatter(-1, importance.topk(count).indices, True)


@register_kernel(
    formula="g_cmp * attn(block means) + g_slc * attn(the block_count likeliest blocks) + g_swa * attn(the window)",
    inputs={**QKV, **dict.fromkeys(("g_cmp", "g_slc", "g_swa"), Fraction())},
    options={
        "block_count": Choice((16, 4)),
        "block_size": BLOCK_SIZE,
        "window_size": Switch(off=0, on=48, probe=5, low=0, high=LONGEST),
        "softmax_scale": SCALE,
    },
    sized_by=["block_count", "block_size"],
    rules=[
        GROUPS,
        HAS_WIDTH,
        Rule("block_count", "at least 3: the first block and the last two", lambda dims: dims["block_count"] >= 3),
    ],
    # FLA's NSA model.
    sizes=Sizes(
        [heads(64, 4, 32)],
        past_two_blocks,
        {
            # More than 16 blocks of 64, so that some are left out.
            "aligned": heads(32, 2, 24) | {"batch": 1, "seq": 1300},
            "odd": heads(16, 1, 17) | {"batch": 2, "seq": 350},
            "long": None,
            "broad": heads(16, 1, 128) | {"batch": 2, "seq": 350},
            "many": None,
            **NO_WIDE_ROWS,
        },
        tokens=(1024, 8192),
        uses=[Use({"window_size": 512}, tokens=(8192,))],
    ),
    lengths=("batch", "seq"),
    widths=("head_dim",),
    rows="batch",
    follows_autocast=False,
    slack=ROUNDED,
    empty_results=like_q,
)
def nsa(
    q: Float[Tensor, "batch seq q_heads head_dim"],
    k: Float[Tensor, "batch seq kv_heads head_dim"],
    v: Float[Tensor, "batch seq kv_heads head_dim"],
    g_cmp: Float[Tensor, "batch seq q_heads"],
    g_slc: Float[Tensor, "batch seq q_heads"],
    g_swa: Float[Tensor, "batch seq q_heads"],
    block_count: int = 16,
    block_size: int = 64,
    window_size: int = 0,
    softmax_scale: float | None = None,
) -> Float[Tensor, "batch seq q_heads head_dim"]:
    """Native sparse attention: a gated sum of causal attention over block means, chosen blocks and a window.

    The heads of a group choose together: the first block, the last two, and those whose means they weigh most.
    With a `window_size` of 0 there is no window, and `g_swa` is unused.
    """
    dtype, scale, kv_heads = q.dtype, scale_for(softmax_scale, q), k.shape[2]
    group = q.shape[2] // kv_heads
    q, k, v = map(widened, (q, k, v))
    k_means, v_means = _block_means(k, block_size), _block_means(v, block_size)

    def rounded(tensor: Tensor) -> Tensor:
        """The choice jumps at a near-tie, so it is made from what a kernel holds: numbers in the inputs' dtype."""
        return widened(tensor.detach().to(dtype))

    def part(start: int, end: int) -> Tensor:
        queries, block_of = q[:, start:end] * scale, torch.arange(end, device=q.device) // block_size
        finished = finished_blocks(start, end, k_means.shape[1], block_size, q.device)
        weights = softmax_over(products(rounded(queries), rounded(k_means)), finished)
        chosen = _chosen_blocks(weights.unflatten(1, (kv_heads, group)).sum(2), block_of[start:], block_count)
        selected = shared(chosen[..., block_of], q.shape[2]) & visible(end - start, end, q.device)

        scores = products(queries, k[:, :end])
        branches = [
            (g_cmp, softmax_over(products(queries, k_means), finished), v_means),
            (g_slc, softmax_over(scores, selected), v[:, :end]),
        ]
        if window_size:
            window = visible(end - start, end, q.device, window=window_size)
            branches.append((g_swa, softmax_over(scores, window), v[:, :end]))
        return torch.stack([g[:, start:end, :, None] * weighted_sum(p, values) for g, p, values in branches]).sum(0)

    return in_blocks(part, (q, k, v, g_cmp, g_slc, g_swa), g_cmp.numel()).to(dtype).contiguous()
