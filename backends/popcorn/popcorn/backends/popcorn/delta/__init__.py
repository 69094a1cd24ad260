"""The gated delta rule, in chunks of 64 tokens.

Within a chunk, let G be the running sum of `g`, D[i, j] = exp(G[i] - G[j]) for j <= i, and S the state before it.
With q and k normalised, and the scale in q:

    inverse = (I + below_diagonal(k k^T * D) beta)^-1
    scores  = (q k^T * D) beta
    errors  = inverse (v - exp(G) k S)
    out     = exp(G) q S + scores errors
    next S  = exp(G[-1]) S + k^T (beta exp(G[-1] - G) errors)

`prepare` computes what does not depend on S, for all chunks at once. `scans` carries S forward and its gradient back,
and `gradients` is again for all chunks at once. The norms are factors of whole rows, so q and k are multiplied as
they are given, and no normalised copy is made.
"""

from popcorn.backends.popcorn.releases import triton_from
from popcorn.declare.manifest import Adapter, Limit, at_most, same_dtype

IN_HALF = Limit("needs float16 or bfloat16", lambda case: case.dtypes["q"] != "float32")
_LIMITS = (
    IN_HALF,
    same_dtype("q", "k", "v"),
    at_most("key_dim", 256),
    triton_from("3.4"),
)

ADAPTERS = (Adapter("gated_delta_rule", "delta.rule:gated_delta_rule", _LIMITS, variant="triton"),)
