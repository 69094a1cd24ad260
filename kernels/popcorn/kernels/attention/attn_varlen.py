import torch
from jaxtyping import Float, Int32
from torch import Tensor

from popcorn import Boundaries, Rule, Sizes, Use, register_kernel
from popcorn.declare.spec import Arguments
from popcorn.kernels._precision import common_dtype
from popcorn.kernels.attention._declaring import (
    GROUPS,
    HAS_WIDTH,
    MODELS,
    NO_WIDE_ROWS,
    OPTIONS,
    QKV,
    ROUNDED,
    Sinks,
    heads,
)
from popcorn.kernels.attention._flash import flash, flash_takes
from popcorn.kernels.attention._general import attention
from popcorn.kernels.attention._longest import longest
from popcorn.kernels.linear_attention._scan import spans

# The sequences lie along the second axis of its launch grid.
MOST_FLASH_BOUNDARIES = 2**16


def _empty_at_both_ends(given: Arguments) -> Arguments:
    edges = given["cu_seqlens"]
    return {"cu_seqlens": torch.cat((edges[:1], edges, edges[-1:]))}


@register_kernel(
    formula="attn(q[a:b], k[a:b], v[a:b]) for each neighbouring a, b in cu_seqlens",
    inputs={**QKV, "cu_seqlens": Boundaries("total"), "sinks": Sinks()},
    options=OPTIONS,
    rules=[GROUPS, HAS_WIDTH, Rule("cu_seqlens", "at least 2 boundaries", lambda dims: dims["boundaries"] >= 2)],
    hard_values={"empty sequences at both ends": _empty_at_both_ends},
    sizes=Sizes(
        # And Gemma 3 1B, whose one key head leaves a GPU few programs.
        (*MODELS, heads(4, 1, 256)),
        lambda tokens: {"total": tokens, "boundaries": max(4, tokens // 1024 + 1)},
        {
            "aligned": heads(6, 2, 80) | {"total": 400, "boundaries": 4},
            "odd": heads(3, 1, 17) | {"total": 400, "boundaries": 4},
            "long": heads(2, 2, 64) | {"total": 2115, "boundaries": 3},
            "broad": heads(4, 2, 256) | {"total": 300, "boundaries": 3},
            "many": heads(2, 1, 64) | {"total": 4000, "boundaries": 301},
            **NO_WIDE_ROWS,
        },
        tokens=(1024, 16384),
        fit=lambda dims: {"boundaries": max(dims["boundaries"], 2)},
        uses=[
            Use({"causal": True}, tokens=(256, 4096, 16384), far={}),
            Use({"causal": True, "window_size": 48}, tokens=(4096,), float16=True),
            Use({"causal": True, "softcap": 50.0}, tokens=(4096,), float16=True),
            # Gemma 2's and gpt-oss's layers.
            Use({"causal": True, "window_size": 48, "softcap": 50.0}, float16=True),
            Use({"causal": True, "sinks": True}, tokens=(4096,)),
            Use({"causal": True, "window_size": 48, "sinks": True}),
        ],
    ),
    lengths=("total", "boundaries"),
    widths=("head_dim",),
    slack=ROUNDED,
    added=("sinks", "dropout_p"),
    empty_results=lambda given: given["q"].new_empty(given["q"].shape, dtype=common_dtype(given["q"])),
)
def attn_varlen(
    q: Float[Tensor, "total q_heads head_dim"],
    k: Float[Tensor, "total kv_heads head_dim"],
    v: Float[Tensor, "total kv_heads head_dim"],
    cu_seqlens: Int32[Tensor, "boundaries"],
    causal: bool = False,
    softmax_scale: float | None = None,
    window_size: int | None = None,
    softcap: float | None = None,
    sinks: Float[Tensor, "q_heads"] | None = None,
    dropout_p: float = 0.0,
) -> Float[Tensor, "total q_heads head_dim"]:
    """`attn` within each packed sequence. `cu_seqlens` rises from 0 to `total`, and a sequence may be empty."""
    # No kernel is ever admitted with dropout, so here the reference itself must be fast.
    if 0 < dropout_p < 1 and softcap is None and sinks is None and len(cu_seqlens) <= MOST_FLASH_BOUNDARIES:
        cast = [tensor.to(common_dtype(q, k, v)) for tensor in (q, k, v)]
        if flash_takes(cast[0][None], cast[1][None], cast[2][None], dropout_p):
            packing = cu_seqlens.contiguous(), longest(cu_seqlens, len(q))
            return flash(cast[0], cast[1], cast[2], causal, softmax_scale, window_size, dropout_p, *packing)
    lengths = [end - start for start, end in spans(cu_seqlens, len(q))]
    pieces = zip(*(tensor[None].split(lengths, 1) for tensor in (q, k, v)), strict=True)
    options = causal, softmax_scale, window_size, softcap, sinks, dropout_p
    return torch.cat([attention(queries, keys, values, *options).squeeze(0) for queries, keys, values in pieces])
