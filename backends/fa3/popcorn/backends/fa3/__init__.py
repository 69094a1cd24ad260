"""FlashAttention-3, for Hopper. It is built from source, and this backend has never been run.

Dispatch chooses it only after `popcorn fill --backend fa3` has proved it on your machine.
"""

from popcorn.declare.manifest import Adapter, Manifest, absent, at_most, multiple_of
from popcorn.kernels._attention_limits import HALF_PRECISION

MANIFEST = Manifest(
    name="fa3",
    distributions=("flash-attn-3",),
    versions=">=3.0.0b1",
    devices=("cuda",),
    install=(
        "build the hopper folder of https://github.com/Dao-AILab/flash-attention, with `python setup.py install` "
        "and CUDA 12.3 or later; "
        "this backend has never been run, so prove it with `popcorn fill --backend fa3`"
    ),
    adapters=(Adapter("attn", "attention:attn"), Adapter("attn_varlen", "attention:attn_varlen")),
    limits=(HALF_PRECISION, multiple_of("head_dim", 8), at_most("head_dim", 256), absent("sinks")),
    min_capability=(9, 0),
    max_capability=(9, 0),
)
