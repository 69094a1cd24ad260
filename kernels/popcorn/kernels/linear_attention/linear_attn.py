from typing import Any, TypeAlias

from jaxtyping import Float
from torch import Tensor

from popcorn import Use, register_kernel
from popcorn.declare.spec import Arguments
from popcorn.kernels._gates import PositiveFeatures
from popcorn.kernels.linear_attention._matrix import Edges, Keys, States, Values, outer, read, recur
from popcorn.kernels.linear_attention._scan import scan
from popcorn.kernels.linear_attention._stateful import (
    head_dims,
    like_results,
    matrix_state,
    scale_for,
    stateful,
)

KeySums: TypeAlias = Float[Tensor, "states heads key_dim"]
_STATES = ("initial_state", "initial_key_sum")


def _empty_results(given: Arguments) -> Any:
    result = like_results(matrix_state)(given)
    if not given["output_final_state"]:
        return result
    output, state = result
    return output, state, state.new_empty(state.shape[:3]) if given["normalize"] else None


@register_kernel(
    formula="S = S + k v^T, z = z + k, o = scale * S^T q, divided by scale * z^T q + 1e-10 if normalize",
    # Linear attention as FLA configures it.
    **stateful(
        [head_dims(4, 512, 512)],
        dict.fromkeys(("q", "k", "initial_key_sum"), PositiveFeatures()),
        more_uses=[Use(dict.fromkeys((*_STATES, "output_final_state"), True), _STATES, tokens=(1, 16), grad=False)],
        empty_results=_empty_results,
    ),
)
def linear_attn(
    q: Keys,
    k: Keys,
    v: Values,
    normalize: bool = True,
    softmax_scale: float | None = None,
    initial_state: States | None = None,
    output_final_state: bool = False,
    cu_seqlens: Edges | None = None,
    initial_key_sum: KeySums | None = None,
) -> Values | tuple[Values, States, KeySums | None]:
    """Linear attention without decay. To `normalize`, queries and keys must be positive, as a feature map makes them.

    The final state is two results: the matrix, then the sum of the keys. That sum is read and returned only if
    `normalize`; otherwise it is None.
    """

    def step(state: Tensor, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        state = state + outer(k, v)
        return read(state, q), state

    if not normalize:
        result = recur(step, (q, k, v), softmax_scale, initial_state, output_final_state, cu_seqlens)
        return (*result, None) if isinstance(result, tuple) else result
    scale = scale_for(softmax_scale, q)
    output, state = scan(step, (q, k, v), (*k.shape[2:], v.shape[3]), initial_state, cu_seqlens)
    # The normaliser is the same recurrence over values that are all 1.
    start = None if initial_key_sum is None else initial_key_sum[..., None]
    total, key_sum = scan(step, (q, k, v.new_ones(*v.shape[:3], 1)), (*k.shape[2:], 1), start, cu_seqlens)
    output = (scale * output / (scale * total + 1e-10)).to(v.dtype)
    return (output, state, key_sum.squeeze(-1)) if output_final_state else output
