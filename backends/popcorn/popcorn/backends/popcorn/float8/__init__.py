"""Layers in float8: Triton kernels that round and transpose, around torch's scaled product."""

from popcorn.backends.popcorn.releases import TUPLES
from popcorn.declare.manifest import Adapter, Limit, at_most

CAPABILITY = (8, 9)
IN_BFLOAT16 = Limit(
    "needs bfloat16, or autocast to it",
    lambda case: (
        {case.autocast} == {"bfloat16"} or {case.autocast or "bfloat16", *case.dtypes.values()} == {"bfloat16"}
    ),
)
_IN_SIXTEENS = Limit(
    "needs widths that 16 divides", lambda case: all(size % 16 == 0 for dim, size in case.dims.items() if dim != "...")
)


def _adapter(op: str, module: str, *limits: Limit) -> Adapter:
    return Adapter(op, f"float8.{module}:{op}", (*limits, TUPLES), variant="triton", min_capability=CAPABILITY)


ADAPTERS = (
    _adapter("float8_linear", "linear", IN_BFLOAT16, _IN_SIXTEENS),
    _adapter("float8_qkv", "linear", IN_BFLOAT16, _IN_SIXTEENS),
    _adapter("float8_mlp", "mlp", IN_BFLOAT16, _IN_SIXTEENS),
    _adapter("float8_norm", "norm", at_most("hidden", 8192)),
)
