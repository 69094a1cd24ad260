"""FlashAttention-4's CuTe kernels, for Hopper and later."""

from popcorn.declare.manifest import USUAL_FLOATS, Adapter, Manifest, at_most, multiple_of
from popcorn.kernels._attention_limits import HALF_PRECISION

MANIFEST = Manifest(
    name="fa4",
    distributions=("flash-attn-4",),
    versions=">=4.0.0b33,<4.1",
    devices=("cuda",),
    install="pip install 'flash-attn-4[cu13]>=4.0.0b33,<4.1' 'nvidia-cutlass-dsl<4.10'",
    adapters=(Adapter("attn", "attention:attn"), Adapter("attn_varlen", "attention:attn_varlen")),
    limits=(USUAL_FLOATS, HALF_PRECISION, multiple_of("head_dim", 8), at_most("head_dim", 256)),
    min_capability=(9, 0),
    slow_to_compile=True,
)
