"""Layers with low-rank adapters. Their products are cuBLAS's, and only the MLP's gate needs Triton."""

from popcorn.declare.manifest import Adapter, Limit

# An adapter's gradients are small, and with no autocast there is no loss scaler to keep them from underflowing.
_KEEPS_RANGE = Limit(
    "rounds adapters to float16 only under autocast",
    lambda case: (
        case.autocast is not None
        or set(case.dtypes.values()) == {"float16"}
        or any(dtype != "float16" for name, dtype in case.dtypes.items() if name == "x" or name.endswith("weight"))
    ),
)

ADAPTERS = (
    Adapter("lora_linear", "lora.projections:lora_linear", (_KEEPS_RANGE,), plain_torch=True),
    Adapter("lora_qkv", "lora.projections:lora_qkv", (_KEEPS_RANGE,), plain_torch=True),
    Adapter("lora_mlp", "lora.mlp:lora_mlp", (_KEEPS_RANGE,)),
)
