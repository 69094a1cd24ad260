"""Flash Linear Attention."""

from popcorn.backends.fla.offers import attention, layers, linear_attention, recurrences, utilities
from popcorn.declare.manifest import USUAL_FLOATS, Manifest

MANIFEST = Manifest(
    name="fla",
    distributions=("flash-linear-attention", "fla-core"),
    versions="==0.6.2",
    devices=("cuda",),
    install="pip install flash-linear-attention==0.6.2",
    adapters=(
        *attention.ADAPTERS,
        *layers.ADAPTERS,
        *linear_attention.ADAPTERS,
        *recurrences.ADAPTERS,
        *utilities.ADAPTERS,
    ),
    limits=(USUAL_FLOATS,),
    min_capability=(8, 0),
    interpretable=True,
    slow_to_compile=True,
    autotuned="fla",
)
