"""Unsloth's Triton kernels. Importing any of them imports all of Unsloth, which patches other libraries."""

from popcorn.declare.manifest import USUAL_FLOATS, Adapter, Manifest, at_most, frozen, option_is, same_dtype

_ONE_BLOCK = (at_most("normalized_shape", 65536),)

MANIFEST = Manifest(
    name="unsloth",
    distributions=("unsloth",),
    versions=">=2026.8.22",
    devices=("cuda",),
    install="pip install 'unsloth>=2026.8.22' (it may downgrade torch, transformers and trl)",
    adapters=(
        Adapter("rms_norm", "norm:rms_norm", _ONE_BLOCK),
        Adapter("layer_norm", "norm:layer_norm", _ONE_BLOCK),
        Adapter("swiglu", "activation:swiglu", (same_dtype("a", "b"),)),
        Adapter("geglu", "activation:geglu", (same_dtype("a", "b"),)),
        Adapter("rope", "positional:rope", (frozen("cos", "sin"),)),
        Adapter("cross_entropy", "loss:cross_entropy", (option_is("label_smoothing", 0.0),)),
    ),
    limits=(USUAL_FLOATS,),
    on_request="unsloth",
)
