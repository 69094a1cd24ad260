"""The declaration of a recurrence whose state is not one matrix of [key_dim, value_dim] a head."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from popcorn import Domain, Sizes
from popcorn.declare.spec import Arguments, Dims
from popcorn.kernels.linear_attention._stateful import (
    TIMED_TOKENS,
    fit_states,
    like_results,
    sequence_lengths,
    state_uses,
    stateful,
)


def only(checks: Mapping[str, Dims]) -> dict[str, Dims | None]:
    """Drops every check shape that `checks` does not name."""
    return {**dict.fromkeys(("odd", "long", "broad", "many", "wide", "wide-odd", "widest", "huge")), **checks}


def with_state(
    state_shape: Callable[[Arguments], Sequence[int]],
    models: Sequence[Dims],
    checks: Mapping[str, Dims],
    inputs: Mapping[str, Domain],
    gates: Sequence[str] = (),
    *,
    tokens: tuple[int, ...] = TIMED_TOKENS,
    **declaration: Any,
) -> dict[str, Any]:
    """`register_kernel`'s keywords. `state_shape` gives one sequence's state, and `declaration` overrides any."""
    sizes = Sizes(models, sequence_lengths, only(checks), tokens=tokens, fit=fit_states, uses=state_uses(gates))
    return stateful(models, inputs, sizes=sizes, empty_results=like_results(state_shape)) | declaration
