"""FLA's short causal convolution."""

from typing import Any

from torch import Tensor

from fla.modules.causal_conv1d import causal_conv1d as fla_causal_conv1d
from popcorn.backends.fla.recurrent_call import checked_boundaries
from popcorn.kernels._adapting import dense, first_order, library_call


@library_call
def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    initial_state: Tensor | None,
    output_final_state: bool,
    cu_seqlens: Tensor | None,
) -> Any:
    y, state = fla_causal_conv1d(
        x,
        dense(weight),
        None if bias is None else dense(bias),
        initial_state=None if initial_state is None else dense(initial_state),
        output_final_state=output_final_state,
        activation=activation,
        cu_seqlens=checked_boundaries(cu_seqlens, x.shape[1]),
    )
    return (first_order(y), state) if output_final_state else first_order(y)
