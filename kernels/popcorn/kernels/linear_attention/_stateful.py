"""What recurrences with `initial_state`, `output_final_state` and `cu_seqlens` declare alike."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from popcorn import Activation, Boundaries, Defaulted, Domain, Rule, Sizes, Use
from popcorn.declare.spec import Arguments, Dims

SCALE = Defaulted(off=None, on=0.2, probe=0.37)
CHUNKED = (4.0, "a chunked kernel rounds its state and its products within a chunk to the inputs' dtype")
STATE_RULES = (
    Rule(
        "cu_seqlens",
        "a batch of 1, which holds the packed sequences",
        lambda d: "boundaries" not in d or d["batch"] == 1,
    ),
    Rule("cu_seqlens", "at least 2 boundaries", lambda d: d.get("boundaries", 2) >= 2),
    Rule("initial_state", "one state for each sequence", lambda d: d.get("states", _sequences(d)) == _sequences(d)),
)


def _sequences(dims: Dims) -> int:
    return dims["boundaries"] - 1 if "boundaries" in dims else dims["batch"]


def head_dims(heads: int, key_dim: int, value_dim: int) -> dict[str, int]:
    return {"heads": heads, "key_dim": key_dim, "value_dim": value_dim}


def sequence_lengths(tokens: int) -> dict[str, int]:
    """Few tokens are a decoding step of several sequences; many are sequences of at most 2048."""
    batch = tokens if tokens <= 16 else 3 if tokens % 3 == 0 else max(1, tokens // 2048)
    return {"batch": batch, "seq": -(-tokens // batch), "states": batch, "boundaries": 4}


def fit_states(dims: Dims) -> Dims:
    """Packs the batch if there are boundaries, and gives each sequence a state."""
    if "boundaries" in dims:
        dims = {**dims, "batch": 1, "seq": dims["batch"] * dims["seq"], "boundaries": max(dims["boundaries"], 2)}
    return {**dims, "states": _sequences(dims)}


# The first two cross a chunk of 64 tokens, and end inside one.
CHECKS: Mapping[str, Dims | None] = {
    "aligned": head_dims(2, 64, 80) | {"batch": 2, "seq": 83},
    "odd": head_dims(3, 17, 19) | {"batch": 2, "seq": 83},
    "long": head_dims(1, 32, 32) | {"batch": 1, "seq": 1100},
    "broad": head_dims(2, 256, 512) | {"batch": 1, "seq": 70},
    "many": head_dims(16, 16, 16) | {"batch": 4100, "seq": 2},
    **dict.fromkeys(("wide", "wide-odd", "widest")),
}
TIMED_TOKENS = (1, 16, 1024, 8192)


def state_uses(gates: Sequence[str]) -> list[Use]:
    """Training, packed training, prefill and decoding, with the gates in float32 and without."""
    uses = []
    for kept in dict.fromkeys([tuple(gates), ()]):
        timed = kept == tuple(gates)
        stateful = (*kept, "initial_state")
        uses += [
            Use({}, kept),
            Use({"cu_seqlens": True}, kept),
            Use({"output_final_state": True}, kept, grad=False),
            Use({"initial_state": True, "output_final_state": True}, stateful, tokens=(1, 16) * timed, grad=False),
        ]
    return uses


def like_results(state_shape: Callable[[Arguments], Sequence[int]], values: str = "v") -> Callable[[Arguments], Any]:
    def empty_results(given: Arguments) -> Any:
        like, boundaries = given[values], given.get("cu_seqlens")
        count = like.shape[0] if boundaries is None else boundaries.shape[0] - 1
        state = like.new_empty(count, *state_shape(given), dtype=torch.promote_types(like.dtype, torch.float32))
        return results(like.new_empty(like.shape), state, like, given["output_final_state"])

    return empty_results


def matrix_state(given: Arguments) -> tuple[int, ...]:
    return *given["k"].shape[2:], given["v"].shape[3]


def stateful(
    models: Sequence[Dims],
    inputs: Mapping[str, Domain],
    gates: Sequence[str] = (),
    checks: Mapping[str, Dims | None] = CHECKS,
    more_uses: Sequence[Use] = (),
    **declaration: Any,
) -> dict[str, Any]:
    """`register_kernel`'s keywords for a state of [heads, key_dim, value_dim]. `declaration` overrides any of them."""
    uses = [*state_uses(gates), *more_uses]
    sizes = Sizes(models, sequence_lengths, checks, tokens=TIMED_TOKENS, fit=fit_states, uses=uses)
    return {
        "inputs": {"initial_state": Activation(), "cu_seqlens": Boundaries("seq"), **inputs},
        "options": {"softmax_scale": SCALE},
        "rules": STATE_RULES,
        "sizes": sizes,
        "lengths": ("batch", "seq", "states", "boundaries"),
        "widths": ("key_dim", "value_dim"),
        "rows": "batch",
        "follows_autocast": False,
        "slack": CHUNKED,
        "empty_results": like_results(matrix_state),
    } | declaration


def scale_for(softmax_scale: float | None, q: Tensor) -> float:
    return q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale


def results(output: Tensor, state: Tensor, values: Tensor, output_final_state: bool) -> Tensor | tuple[Tensor, Tensor]:
    output = output.to(values.dtype)
    return (output, state) if output_final_state else output
