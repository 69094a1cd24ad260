from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from popcorn import Activation, Boundaries, Domain, Rule, Sizes, Use, register_kernel
from popcorn.declare.domains import Request
from popcorn.kernels._precision import widened
from popcorn.kernels.linear_attention._packed import each_sequence, sequence_count
from popcorn.kernels.linear_attention._stateful import (
    CHUNKED,
    STATE_RULES,
    fit_states,
    like_results,
    results,
    sequence_lengths,
)

_CHUNK = 64


@dataclass(frozen=True)
class StepSizes(Domain):
    """Positive, and spread over two orders of magnitude, as a softplus leaves them."""

    def draw(self, request: Request) -> Tensor:
        return F.softplus(request.empty(torch.float32).normal_(-2, 1, generator=request.generator())).to(request.dtype)


@dataclass(frozen=True)
class Rates(Domain):
    """Negative. With `StepSizes`, a state lasts for 10 to 100 tokens."""

    def draw(self, request: Request) -> Tensor:
        return request.empty().uniform_(-0.5, -0.05, generator=request.generator())

    def hard_values(self, tensor: Tensor, options: Mapping[str, Any]) -> dict[str, Tensor]:
        return {"no decay": torch.zeros_like(tensor), "strong decay": tensor * 64}


def _dims(heads: int, head_dim: int, groups: int, state_dim: int) -> dict[str, int]:
    return {"heads": heads, "head_dim": head_dim, "groups": groups, "state_dim": state_dim}


# The first two cross a chunk of 64 tokens, and end inside one.
_CHECKS = {
    "aligned": _dims(6, 40, 2, 72) | {"batch": 2, "seq": 83},
    "odd": _dims(6, 17, 3, 19) | {"batch": 2, "seq": 83},
    "long": _dims(4, 40, 1, 72) | {"batch": 1, "seq": 1100},
    "broad": _dims(4, 128, 2, 256) | {"batch": 1, "seq": 70},
    "many": _dims(16, 16, 2, 16) | {"batch": 4100, "seq": 2},
    **dict.fromkeys(("wide", "wide-odd", "widest")),
}
_KEPT = ("dt", "A", "D", "initial_state")
# Training, packed training, both with a cache, and decoding.
_USES = (
    Use({"D": True}, _KEPT, tokens=(1024, 8192), float16=True),
    Use({"D": True, "cu_seqlens": True}, _KEPT),
    Use({"D": True, "output_final_state": True}, _KEPT, float16=True),
    Use({"D": True, "cu_seqlens": True, "output_final_state": True}, _KEPT),
    Use(
        {"D": True, "initial_state": True, "output_final_state": True}, _KEPT, tokens=(1, 16), grad=False, float16=True
    ),
)


def _in_chunks(state: Tensor, written: Tensor, logs: Tensor, B: Tensor, C: Tensor) -> tuple[Tensor, Tensor]:
    """Heads come first. Only sums of logarithms are exponentiated, never differences, which would cancel."""
    seq, groups = logs.shape[2], B.shape[1]
    size = min(_CHUNK, max(seq, 1))
    chunks = max(-(-seq // size), 1)

    def cut(tensor: Tensor) -> Tensor:
        """As [batch, groups, a group's heads, chunks, size, width]."""
        padded = F.pad(tensor, (0, 0, 0, chunks * size - seq))
        return torch.unflatten(torch.unflatten(padded, 2, (chunks, size)), 1, (groups, -1))

    written, logs, B, C = cut(written), cut(logs[..., None]), cut(B), cut(C)
    between = logs.expand(*logs.shape[:-1], size).tril(-1).cumsum(-2).exp()
    from_start = logs.cumsum(-2).exp()
    added = (written * between[..., -1, :, None]).mT @ B
    state, before = torch.unflatten(state, 1, (groups, -1)), []
    for whole, new in zip(from_start[..., -1:, :].unbind(3), added.unbind(3), strict=True):
        before.append(state)
        state = torch.addcmul(new, state, whole)
    y = ((C @ B.mT).tril() * between) @ written + from_start * (C @ torch.stack(before, 3).mT)
    return y.flatten(3, 4).flatten(1, 2)[:, :, :seq], state.flatten(1, 2)


@register_kernel(
    formula="S = exp(dt A) S + dt x B^T, y = S C + D x",
    inputs={"dt": StepSizes(), "A": Rates(), "initial_state": Activation(), "cu_seqlens": Boundaries("seq")},
    rules=[
        *STATE_RULES,
        Rule("B", "a number of groups that divides the heads", lambda d: d["groups"] > 0 == d["heads"] % d["groups"]),
    ],
    sizes=Sizes(
        # Mamba-2 1.3B, and Nemotron-H 8B.
        [_dims(64, 64, 1, 128), _dims(128, 64, 8, 128)],
        sequence_lengths,
        _CHECKS,
        tokens=(1, 1024, 8192),
        fit=fit_states,
        uses=_USES,
    ),
    lengths=("batch", "seq", "states", "boundaries"),
    widths=("head_dim", "state_dim"),
    rows="batch",
    follows_autocast=False,
    slack=CHUNKED,
    empty_results=like_results(lambda given: (*given["x"].shape[2:], given["B"].shape[3]), values="x"),
)
def mamba2_scan(
    x: Float[Tensor, "batch seq heads head_dim"],
    dt: Float[Tensor, "batch seq heads"],
    A: Float[Tensor, "heads"],
    B: Float[Tensor, "batch seq groups state_dim"],
    C: Float[Tensor, "batch seq groups state_dim"],
    D: Float[Tensor, "heads"] | None = None,
    initial_state: Float[Tensor, "states heads head_dim state_dim"] | None = None,
    output_final_state: bool = False,
    cu_seqlens: Int[Tensor, "boundaries"] | None = None,
) -> (
    Float[Tensor, "batch seq heads head_dim"]
    | tuple[Float[Tensor, "batch seq heads head_dim"], Float[Tensor, "states heads head_dim state_dim"]]
):
    """Mamba-2's state space. `dt` is past its softplus, `A` is negative, and neighbouring heads share `B` and `C`."""
    wide = widened(x)
    steps = dt.to(wide.dtype)
    if initial_state is None:
        states = wide.new_zeros(sequence_count(x, cu_seqlens), *x.shape[2:], B.shape[3])
    else:
        states = initial_state.to(wide.dtype)
    inputs = wide * steps[..., None], steps * A.to(wide.dtype), B.to(wide.dtype), C.to(wide.dtype)
    y, states = each_sequence(_in_chunks, inputs, (states,), cu_seqlens)
    return results(y if D is None else y + D[:, None] * wide, states, x, output_final_state)
