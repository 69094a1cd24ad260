"""A mixture of experts, in grouped products."""

import torch

from popcorn.backends.popcorn.releases import TUPLES
from popcorn.declare.case import Case
from popcorn.declare.manifest import Adapter, Limit, multiple_of


def _multiplies_in_bfloat16(case: Case) -> bool:
    dtypes = {case.dtypes[name] for name in ("x", "gate_up_weight", "down_weight")}
    return case.autocast == "bfloat16" or (case.autocast is None and dtypes == {"bfloat16"})


_SMALL_OFFSETS = Limit(
    "needs under 2^31 choices, and under 2^31 weights in an expert",
    lambda case: (
        max(case.dims["..."] * case.dims["top_k"], 2 * case.dims["hidden"] * case.dims["intermediate"]) < 2**31
    ),
)
IN_BFLOAT16 = Limit("multiplies only in bfloat16", _multiplies_in_bfloat16)
_TORCH_PRODUCT = (
    _SMALL_OFFSETS,
    IN_BFLOAT16,
    multiple_of("hidden", 8),
    multiple_of("intermediate", 8),
    Limit("needs under 1024 experts", lambda case: case.dims["experts"] < 1024),
    Limit("needs torch 2.8 or later", lambda case: hasattr(torch, "_grouped_mm")),
)

ADAPTERS = (
    Adapter("experts", "routed.mixture:experts", (_SMALL_OFFSETS, TUPLES)),
    Adapter("experts", "routed.mixture:around_torch_products", (*_TORCH_PRODUCT, TUPLES), variant="grouped_fused"),
    Adapter("experts", "routed.plain:experts", _TORCH_PRODUCT, "grouped", plain_torch=True, needs_device=True),
)
