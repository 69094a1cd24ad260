from collections.abc import Callable

import torch
from jaxtyping import Float
from torch import Tensor

from popcorn import Sizes, Use, register_kernel
from popcorn.declare.spec import FAR, Arguments
from popcorn.kernels.attention._declaring import (
    CHECKS,
    GROUPS,
    HAS_WIDTH,
    MODELS,
    OPTIONS,
    QKV,
    ROUNDED,
    Sinks,
    sequences,
)
from popcorn.kernels.attention._general import attention

CACHED_TOKENS = 4096
DECODING = (1, 16)
LONGEST_HAZARD = 300
MOST_HEADS = 128


def _lengths(tokens: int) -> dict[str, int]:
    """Few tokens are a decoding step of several sequences, each against its cache."""
    if tokens <= max(DECODING):
        return {"batch": tokens, "seq": 1, "kv_seq": CACHED_TOKENS}
    lengths = sequences(tokens)
    return lengths | {"kv_seq": lengths["seq"]}


def _unequal(queries: float, keys: float) -> Callable[[Arguments], Arguments]:
    """Each length as a share of the keys'. There is at least one query."""

    def resized(given: Arguments) -> Arguments:
        length = min(given["k"].shape[1], LONGEST_HAZARD)
        counts = {"q": max(1, int(length * queries)), "k": int(length * keys), "v": int(length * keys)}
        places = {name: torch.arange(count, device=given[name].device) for name, count in counts.items()}
        return {name: given[name].index_select(1, at % given[name].shape[1]) for name, at in places.items()}

    return resized


def _heads_before_tokens(given: Arguments) -> str | None:
    _, tokens, heads, _ = given["q"].shape
    if heads <= max(tokens, MOST_HEADS):
        return None
    return (
        f"q is read as {tokens} tokens of {heads} heads. For torch's [batch, heads, tokens, width], transpose axes 1 "
        "and 2, or call popcorn.nn.functional.scaled_dot_product_attention"
    )


@register_kernel(
    formula="softmax(softcap * tanh(scale * q k^T / softcap) + mask, sinks) v",
    inputs={**QKV, "sinks": Sinks()},
    options=OPTIONS,
    rules=[GROUPS, HAS_WIDTH],
    # Evidence does not tell lengths apart, so every check that can admit a call tries unequal ones.
    hard_values={
        "one query against a cache": _unequal(0, 1),
        "fewer queries than keys": _unequal(0.7, 1),
        "more queries than keys": _unequal(1, 0.4),
        "no keys": _unequal(1, 0),
    },
    sizes=Sizes(
        MODELS,
        _lengths,
        {name: dims and {**dims, "kv_seq": dims["seq"]} for name, dims in CHECKS.items()},
        tokens=(*DECODING, 1024, 16384),
        uses=[
            Use({"causal": True}, tokens=(256, 1024, 4096, 16384), far={}),
            Use({"causal": True}, tokens=DECODING, grad=False, far={"seq": 1, "kv_seq": FAR}),
            Use({"causal": True, "window_size": 1024}, tokens=(*DECODING, 1024, 16384), float16=True),
            Use({"causal": True, "softcap": 50.0}, tokens=(16, 4096), float16=True),
            # Gemma 2's and gpt-oss's layers.
            Use({"causal": True, "window_size": 48, "softcap": 50.0}, float16=True),
            Use({"causal": True, "sinks": True}, tokens=(4096,)),
            Use({"causal": True, "window_size": 48, "sinks": True}),
        ],
    ),
    lengths=("batch", "seq", "kv_seq"),
    widths=("head_dim",),
    rows="batch",
    slack=ROUNDED,
    added=("sinks", "dropout_p"),
    likely_mistake=_heads_before_tokens,
)
def attn(
    q: Float[Tensor, "batch seq q_heads head_dim"],
    k: Float[Tensor, "batch kv_seq kv_heads head_dim"],
    v: Float[Tensor, "batch kv_seq kv_heads head_dim"],
    causal: bool = False,
    softmax_scale: float | None = None,
    window_size: int | None = None,
    softcap: float | None = None,
    sinks: Float[Tensor, "q_heads"] | None = None,
    dropout_p: float = 0.0,
) -> Float[Tensor, "batch seq q_heads head_dim"]:
    """Softmax attention with grouped heads. The last query stands at the last key, as it does with a KV cache.

    Tensors are [batch, tokens, heads, width]. torch's function has the heads first, and such tensors are often legal
    here too, but give another result.

    A query sees the `window_size` keys that end at its own position and, unless `causal`, the `window_size - 1` after
    it. A query that sees no key gives zeros. Each of `sinks` is a logit that joins its head's softmax as it is, and
    weighs no value. `dropout_p` is the share of the weights that are dropped.
    """
    return attention(q, k, v, causal, softmax_scale, window_size, softcap, sinks, dropout_p)
