"""Recurrences as matrix products over chunks of tokens, in plain torch."""

from popcorn.declare.manifest import Adapter

ADAPTERS = tuple(
    Adapter(op, f"chunked.recurrences:{op}", plain_torch=True)
    for op in ("gla", "simple_gla", "delta_rule", "gated_delta_rule", "kda")
)
