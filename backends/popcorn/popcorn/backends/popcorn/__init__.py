"""Popcorn's own Triton kernels, and its recurrences in plain torch."""

from popcorn.backends.popcorn import chunked
from popcorn.declare.manifest import USUAL_FLOATS, Adapter, Manifest
from popcorn.evidence.environment import TRITON_DISTRIBUTIONS

_OPS_BY_MODULE = {
    "norm": ("rms_norm", "add_rms_norm", "layer_norm", "rms_norm_gated"),
    "glu": ("swiglu", "geglu"),
    "softmax": ("softmax",),
    "rotary": ("rope", "rotary_embedding"),
    "loss": ("cross_entropy", "selective_log_softmax"),
    "linear_loss": ("linear_cross_entropy",),
    "mlp": ("swiglu_mlp", "momoe"),
}

MANIFEST = Manifest(
    name="popcorn",
    distributions=TRITON_DISTRIBUTIONS,
    versions=">=3.1",
    devices=("cuda",),
    install="pip install triton (a CUDA build of torch brings it)",
    adapters=(
        *(Adapter(op, f"{module}:{op}") for module, ops in _OPS_BY_MODULE.items() for op in ops),
        *chunked.ADAPTERS,
    ),
    limits=(USUAL_FLOATS,),
    min_capability=(8, 0),
    interpretable=True,
    splits="splits:SPLITS",
)
