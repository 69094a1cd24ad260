from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from popcorn import Domain, Parameter, Sizes, Uniform, Use, register_kernel
from popcorn.declare.domains import Request
from popcorn.declare.spec import Arguments
from popcorn.kernels._precision import widened
from popcorn.kernels.linear_attention._own_state import only
from popcorn.kernels.linear_attention._scan import scan
from popcorn.kernels.linear_attention._stateful import TIMED_TOKENS, sequence_lengths


@dataclass(frozen=True)
class _Sums(Domain):
    """A numerator, a positive denominator, and the exponent that they share."""

    def draw(self, request: Request) -> Tensor:
        state = request.empty().normal_(generator=request.generator())
        state[:, 1] = 1 + state[:, 1].abs()
        return state

    def hard_values(self, tensor: Tensor, options: Mapping[str, Any]) -> dict[str, Tensor]:
        start = torch.zeros_like(tensor)
        start[:, 2] = max(-1e30, torch.finfo(tensor.dtype).min)
        return {"the state before any token": start}

    def varied(self, tensor: Tensor) -> Tensor:
        return tensor.roll(1, -1)


def _empty_results(given: Arguments) -> tuple[Tensor, Tensor]:
    return given["v"].new_empty(given["v"].shape), widened(given["v"].new_empty(given["state"].shape))


def _add(state: Tensor, exponent: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The state's sums at `exponent`, plus exp(k) * v and exp(k), all at the larger exponent so that none overflows."""
    larger = exponent.where(exponent > k, k)
    old, new = (exponent - larger).exp(), (k - larger).exp()
    return old * state[:, 0] + new * v, old * state[:, 1] + new, larger


@register_kernel(
    formula="o = (a + exp(u + k) v) / (b + exp(u + k)), then [a b] = exp(-exp(w)) [a b] + exp(k) [v 1]",
    inputs={"w": Uniform(-5.0, 3.0), "u": Parameter(mean=-1.2), "state": _Sums()},
    sizes=Sizes(
        # RWKV-4 1.5B and 7B.
        [{"channels": 2048}, {"channels": 4096}],
        sequence_lengths,
        only(
            {"aligned": {"channels": 328}, "odd": {"channels": 17}, "long": {"channels": 136, "batch": 1, "seq": 1100}}
        ),
        tokens=TIMED_TOKENS,
        uses=[Use({}, ("state",), tokens=(1, 16)), Use({}, ("w", "u", "state"))],
    ),
    lengths=("batch", "seq"),
    rows="batch",
    follows_autocast=False,
    empty_results=_empty_results,
)
def rwkv4(
    w: Float[Tensor, "channels"],
    u: Float[Tensor, "channels"],
    k: Float[Tensor, "batch seq channels"],
    v: Float[Tensor, "batch seq channels"],
    state: Float[Tensor, "batch 3 1 channels"],
) -> tuple[Float[Tensor, "batch seq channels"], Float[Tensor, "batch 3 1 channels"]]:
    """RWKV-4's decaying mean of `v`, weighted by exp(k), with a bonus `u` for the current token.

    The state is (a, b, p) for the sums a * exp(p) and b * exp(p). A sequence starts from (0, 0, -1e30).
    """
    rate = widened(w).exp()

    def step(state: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        numerator, denominator, _ = _add(state, state[:, 2], u + k, v)
        return numerator / denominator, torch.stack(_add(state, state[:, 2] - rate, k, v), 1)

    output, last = scan(step, (k, v), (3, len(w)), state[:, :, 0])
    return output.to(v.dtype), last[:, :, None]
