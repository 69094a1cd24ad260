import torch
from jaxtyping import Float, Int32
from torch import Tensor

from popcorn import Boundaries, Rule, Sizes, Use, register_kernel
from popcorn.declare.spec import Arguments
from popcorn.kernels._precision import common_dtype
from popcorn.kernels.attention._attend import attend
from popcorn.kernels.attention._declaring import GROUPS, HAS_WIDTH, MODELS, NO_WIDE_ROWS, OPTIONS, QKV, ROUNDED, heads
from popcorn.kernels.linear_attention._scan import spans


def _empty_at_both_ends(given: Arguments) -> Arguments:
    edges = given["cu_seqlens"]
    return {"cu_seqlens": torch.cat((edges[:1], edges, edges[-1:]))}


@register_kernel(
    formula="attn(q[a:b], k[a:b], v[a:b]) for each neighbouring a, b in cu_seqlens",
    inputs={**QKV, "cu_seqlens": Boundaries("total")},
    options=OPTIONS,
    rules=[GROUPS, HAS_WIDTH, Rule("cu_seqlens", "at least 2 boundaries", lambda dims: dims["boundaries"] >= 2)],
    hard_values={"empty sequences at both ends": _empty_at_both_ends},
    sizes=Sizes(
        MODELS,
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
            Use({"causal": True, "window_size": 48}, tokens=(4096,), mixed_at=("aligned",)),
            Use({"causal": True, "softcap": 50.0}, tokens=(4096,)),
        ],
    ),
    lengths=("total", "boundaries"),
    slack=ROUNDED,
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
) -> Float[Tensor, "total q_heads head_dim"]:
    """`attn` within each packed sequence. `cu_seqlens` rises from 0 to `total`, and a sequence may be empty."""
    lengths = [end - start for start, end in spans(cu_seqlens, len(q))]
    pieces = zip(*(tensor[None].split(lengths, 1) for tensor in (q, k, v)), strict=True)
    options = causal, softmax_scale, window_size, softcap
    return torch.cat([attend(queries, keys, values, *options).squeeze(0) for queries, keys, values in pieces])
