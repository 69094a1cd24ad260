"""The short convolution and the Mamba-2 scan."""

from popcorn.backends.popcorn.releases import TUPLES, triton_from
from popcorn.declare.manifest import Adapter, at_most, multiple_of, same_dtype

_SCAN_LIMITS = (
    same_dtype("x", "B", "C"),
    multiple_of("head_dim", 8),
    at_most("head_dim", 128),
    multiple_of("state_dim", 8),
    at_most("state_dim", 256),
    # The compiler of 3.1 crashes on it.
    triton_from("3.2"),
)

ADAPTERS = (
    # A window lives in registers.
    Adapter("causal_conv1d", "state_space.convolution:causal_conv1d", (at_most("width", 8), TUPLES), variant="triton"),
    Adapter("mamba2_scan", "state_space.scan:mamba2_scan", _SCAN_LIMITS, variant="triton"),
)
