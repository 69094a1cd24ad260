"""What one token does to a state of [key_dim, value_dim], and the annotations that such recurrences share."""

import itertools
from typing import TypeAlias

from jaxtyping import Float, Int
from torch import Tensor

from popcorn import Use
from popcorn.kernels.linear_attention._scan import Step, scan
from popcorn.kernels.linear_attention._stateful import results, scale_for

Keys: TypeAlias = Float[Tensor, "batch seq heads key_dim"]
Values: TypeAlias = Float[Tensor, "batch seq heads value_dim"]
Scalars: TypeAlias = Float[Tensor, "batch seq heads"]
States: TypeAlias = Float[Tensor, "states heads key_dim value_dim"]
Edges: TypeAlias = Int[Tensor, "boundaries"]

# Qwen3-Next keeps `g` in float32, and `beta` in the activations' dtype.
HALF_BETA_USES = (
    Use({}, ("g",)),
    Use({"cu_seqlens": True}, ("g",)),
    Use({"output_final_state": True}, ("g",), grad=False),
    Use({"initial_state": True, "output_final_state": True}, ("g", "initial_state"), grad=False),
)
# Each way to train in half precision, since a call of a kind with no pass would run the token loop.
TRAINING_USES = tuple(
    Use({"initial_state": resumed, "output_final_state": final, "cu_seqlens": packed}, (*gates, *state))
    for state in (("initial_state",), ())
    for gates in (("g", "beta"), ("g",), (), ("beta",))
    for resumed, final, packed in itertools.product((False, True), repeat=3)
)


def read(state: Tensor, key: Tensor) -> Tensor:
    return (key[..., None, :] @ state).squeeze(-2)


def outer(key: Tensor, value: Tensor) -> Tensor:
    return key[..., None] * value[..., None, :]


def corrected(state: Tensor, key: Tensor, value: Tensor, beta: Tensor) -> Tensor:
    """The delta rule: moves what the state holds under `key` a fraction `beta` of the way to `value`."""
    return state + outer(key, beta[..., None] * (value - read(state, key)))


def recur(
    step: Step,
    inputs: tuple[Tensor, ...],
    softmax_scale: float | None,
    initial_state: Tensor | None,
    output_final_state: bool,
    cu_seqlens: Tensor | None,
) -> Tensor | tuple[Tensor, Tensor]:
    """An op's results, from its step and its inputs, which begin with queries, keys and values."""
    q, _, v, *_ = inputs
    output, state = scan(step, inputs, (*q.shape[2:], v.shape[-1]), initial_state, cu_seqlens)
    return results(output * scale_for(softmax_scale, q), state, v, output_final_state)
