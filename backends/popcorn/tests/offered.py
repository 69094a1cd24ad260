"""The ops that have a Triton kernel, attention aside, and their cases at sizes that the interpreter runs quickly."""

import pytest

from popcorn.backends.popcorn import MANIFEST
from popcorn.declare.plan import dims_for

TRITON_OPS = [
    # test_experts.py has its quicker part.
    pytest.param(adapter.op, marks=pytest.mark.slow) if adapter.op == "experts" else adapter.op
    for adapter in MANIFEST.adapters
    if not (adapter.plain_torch or adapter.variant)
]


def shortened(spec, case):
    """The interpreter runs one program at a time, so it gets few rows and few experts."""
    fixed, tokens = spec.fixed_dims(case.dims), 3 if spec.tokens(case.dims) < 9 else 18 if "seq" in spec.dims else 6
    if spec.name == "linear_logprobs":
        tokens = 3
    if "experts" in fixed:
        top_k = min(fixed["top_k"], 2)
        fixed |= {"experts": 3, "top_k": top_k, "intermediate": fixed["intermediate"] % 128}
        case = case._replace(options={"top_k": top_k}) if spec.sized_by else case
    return case._replace(dims=dims_for(spec, tokens, fixed))


def distinct(spec, cases):
    return list({repr(short): short for short in (shortened(spec, case) for case in cases)}.values())
