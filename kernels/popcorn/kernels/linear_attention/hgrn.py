from jaxtyping import Float, Int
from torch import Tensor

from popcorn import register_kernel
from popcorn.kernels._gates import LogDecay
from popcorn.kernels.linear_attention._scan import scan
from popcorn.kernels.linear_attention._stateful import like_results, results, stateful

# The first two cross a chunk of 128 tokens, and end inside one.
_CHECKS = {
    "aligned": {"batch": 2, "seq": 147, "hidden": 136},
    "odd": {"batch": 2, "seq": 147, "hidden": 17},
    "long": {"batch": 1, "seq": 1100, "hidden": 32},
    "many": {"batch": 65600, "seq": 2, "hidden": 16},
    **dict.fromkeys(("broad", "wide", "wide-odd", "widest")),
}


@register_kernel(
    formula="h = exp(g) * h + x",
    # HGRN 1.3B.
    **stateful(
        [{"hidden": 2048}],
        {"g": LogDecay()},
        gates=["g"],
        checks=_CHECKS,
        options={},
        widths=["hidden"],
        empty_results=like_results(lambda given: given["x"].shape[2:], values="x"),
    ),
)
def hgrn(
    x: Float[Tensor, "batch seq hidden"],
    g: Float[Tensor, "batch seq hidden"],
    initial_state: Float[Tensor, "states hidden"] | None = None,
    output_final_state: bool = False,
    cu_seqlens: Int[Tensor, "boundaries"] | None = None,
) -> Float[Tensor, "batch seq hidden"] | tuple[Float[Tensor, "batch seq hidden"], Float[Tensor, "states hidden"]]:
    """HGRN's recurrence: a running sum of each feature, under a decay whose logarithm is `g`."""

    def step(state: Tensor, x: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
        state = state * g.exp() + x
        return state, state

    return results(*scan(step, (x, g), x.shape[2:], initial_state, cu_seqlens), x, output_final_state)
