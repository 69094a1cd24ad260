"""QuACK's CuTe kernels, for Hopper and later."""

from popcorn.declare.manifest import USUAL_FLOATS, Adapter, Limit, Manifest, at_most, frozen, multiple_of, option_is

_WIDEST_ROW = 65536


def _row(dim: str) -> tuple[Limit, ...]:
    return multiple_of(dim, 8), at_most(dim, _WIDEST_ROW)


MANIFEST = Manifest(
    name="quack",
    distributions=("quack-kernels",),
    versions=">=0.6.2,<0.7",
    devices=("cuda",),
    install="pip install 'quack-kernels[cu13]>=0.6.2,<0.7' 'nvidia-cutlass-dsl<4.10'",
    adapters=(
        Adapter("rms_norm", "norm:rms_norm", _row("normalized_shape")),
        Adapter("layer_norm", "norm:layer_norm", _row("normalized_shape")),
        Adapter("add_rms_norm", "norm:add_rms_norm", _row("hidden")),
        Adapter("softmax", "scores:softmax", _row("hidden")),
        Adapter(
            "cross_entropy",
            "scores:cross_entropy",
            (multiple_of("vocab", 8), option_is("label_smoothing", 0.0), option_is("softcap", None)),
        ),
        Adapter(
            "rotary_embedding",
            "positional:rotary_embedding",
            (frozen("cos", "sin"), multiple_of("head_dim", 8), at_most("head_dim", 512), multiple_of("half", 4)),
        ),
        Adapter("hadamard_transform", "transform:hadamard_transform", (at_most("hadamard_dim", 32768),)),
    ),
    limits=(USUAL_FLOATS,),
    min_capability=(9, 0),
    slow_to_compile=True,
)
