"""What fused attention kernels cannot take. Manifests import this, so it stays outside the family's folder."""

from popcorn.declare.case import Case
from popcorn.declare.manifest import Limit


def _dtypes(case: Case) -> set[str]:
    given = {case.dtypes[name] for name in "qkv"}
    return {case.autocast} if case.autocast and "float64" not in given else given


ONE_DTYPE = Limit("needs one dtype for q, k, v", lambda case: len(_dtypes(case)) == 1)
HALF_PRECISION = Limit(
    "needs q, k, v all in bfloat16 or all in float16", lambda case: _dtypes(case) in ({"bfloat16"}, {"float16"})
)


def little_padding(case: Case) -> bool:
    """A kernel that starts its causal mask at the first key needs the queries padded to the keys' length."""
    return not case.options["causal"] or 2 * case.dims["seq"] >= case.dims["kv_seq"]
