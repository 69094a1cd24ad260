"""The short convolution and the Mamba-2 scan before the judge: in Triton's interpreter, or on the GPU."""

import functools

import pytest
from judging import small_case

BACKEND = "popcorn:triton"
STATES = {"initial_state": True, "output_final_state": True}
SILU = {"activation": "silu", "bias": True}
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def convolution(seq, width=4, channels=16, dtype="bfloat16", grad=True, **changes):
    dims = {"batch": 2, "seq": seq, "channels": channels, "width": width}
    return "causal_conv1d", small_case("causal_conv1d", dims, dtype, grad, **changes)


def scan(seq, head_dim=8, state_dim=24, heads=4, dtype="bfloat16", grad=True, batch=1, **changes):
    dims = {"batch": batch, "seq": seq, "heads": heads, "head_dim": head_dim, "groups": 2, "state_dim": state_dim}
    return "mamba2_scan", small_case("mamba2_scan", dims, dtype, grad, **changes)
