"""The kernels of a decoding step. None reads a tensor's values on the host, so a CUDA graph can hold them."""

from popcorn.declare.manifest import FORWARD_ONLY, Adapter, Caution, Limit, at_most, same_dtype
from popcorn.kernels._attention_limits import HALF_PRECISION

_ATTENTION = (
    FORWARD_ONLY,
    HALF_PRECISION,
    same_dtype("q", "k_cache", "v_cache"),
    at_most("head_dim", 256),
    Limit("needs at most 64 query heads for each kv head", lambda c: c.dims["q_heads"] <= 64 * c.dims["kv_heads"]),
)
_PRODUCTS = (
    FORWARD_ONLY,
    Limit("needs float16 or bfloat16", lambda case: case.dtypes["x"] != "float32"),
    Limit("needs one dtype for all tensors", lambda case: len({*case.dtypes.values()}) == 1),
    Caution("is tiled for at most 64 rows", lambda case: case.dims["..."] <= 64),
)

ADAPTERS = (
    Adapter("decode_attn", "decode.attention:decode_attn", _ATTENTION, variant="triton"),
    Adapter("decode_glu", "decode.products:decode_glu", _PRODUCTS, variant="triton"),
    Adapter("decode_qkv", "decode.products:decode_qkv", _PRODUCTS, variant="triton"),
)
