from jaxtyping import Float
from torch import Tensor

from popcorn import Parameter, Projection, register_kernel
from popcorn.kernels.linear._decoding import product, step_sizes

_BIASES = ("q_bias", "k_bias", "v_bias")


def _dims(*sizes: int) -> dict[str, int]:
    return dict(zip(("hidden", "q_features", "k_features", "v_features"), sizes, strict=True))


@register_kernel(
    formula="x @ weight.T + bias, for each of q, k and v",
    inputs={
        **dict.fromkeys(("q_weight", "k_weight", "v_weight"), Projection()),
        **dict.fromkeys(_BIASES, Parameter(mean=0.0)),
    },
    # Llama 3 8B and Llama 3.2 1B. Qwen2 has biases.
    sizes=step_sizes(
        [_dims(4096, 4096, 1024, 1024), _dims(2048, 2048, 512, 512)],
        _dims(2184, 72, 24, 40),
        _dims(35, 33, 17, 19),
        dict.fromkeys(_BIASES, True),
    ),
    rows="...",
    widths=("hidden",),
    follows_autocast=False,
)
def decode_qkv(
    x: Float[Tensor, "... hidden"],
    q_weight: Float[Tensor, "q_features hidden"],
    k_weight: Float[Tensor, "k_features hidden"],
    v_weight: Float[Tensor, "v_features hidden"],
    q_bias: Float[Tensor, "q_features"] | None = None,
    k_bias: Float[Tensor, "k_features"] | None = None,
    v_bias: Float[Tensor, "v_features"] | None = None,
) -> tuple[Float[Tensor, "... q_features"], Float[Tensor, "... k_features"], Float[Tensor, "... v_features"]]:
    """Three projections of the few rows of a decoding step, in the dtype of `x`."""
    return product(x, q_weight, q_bias), product(x, k_weight, k_bias), product(x, v_weight, v_bias)
