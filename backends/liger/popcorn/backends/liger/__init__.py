"""Liger Kernel."""

from popcorn.declare.manifest import (
    FORWARD_ONLY,
    USUAL_FLOATS,
    Adapter,
    Manifest,
    at_most,
    frozen,
    same_dtype,
)

_BLOCK = 65536

MANIFEST = Manifest(
    name="liger",
    distributions=("liger-kernel",),
    versions="==0.8.7",
    devices=("cuda",),
    install="pip install liger-kernel==0.8.7",
    adapters=(
        Adapter("rms_norm", "norm:rms_norm", (at_most("normalized_shape", _BLOCK),)),
        Adapter("layer_norm", "norm:layer_norm", (at_most("normalized_shape", _BLOCK),)),
        Adapter("add_rms_norm", "norm:add_rms_norm", (at_most("hidden", _BLOCK),)),
        Adapter("swiglu", "activation:swiglu", (at_most("hidden", _BLOCK), same_dtype("a", "b"))),
        Adapter("geglu", "activation:geglu", (at_most("hidden", _BLOCK), same_dtype("a", "b"))),
        Adapter("softmax", "activation:softmax"),
        Adapter("rope", "positional:rope", (frozen("cos", "sin"),)),
        Adapter("cross_entropy", "loss:cross_entropy"),
        Adapter("linear_cross_entropy", "loss:linear_cross_entropy"),
        Adapter("selective_log_softmax", "loss:selective_log_softmax", (FORWARD_ONLY,)),
    ),
    limits=(USUAL_FLOATS,),
    interpretable=True,
)
