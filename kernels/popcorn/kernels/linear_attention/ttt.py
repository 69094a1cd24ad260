from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from popcorn import Domain, register_kernel
from popcorn.declare.domains import Request
from popcorn.declare.spec import Arguments
from popcorn.kernels._precision import widened
from popcorn.kernels.linear_attention import _test_time
from popcorn.kernels.linear_attention._own_state import with_state
from popcorn.kernels.linear_attention._packed import each_sequence, sequence_count
from popcorn.kernels.linear_attention._stateful import results
from popcorn.kernels.linear_attention._test_time import loss_terms, with_own_norm


@dataclass(frozen=True)
class _Rates(Domain):
    """From a zero state the norm divides by sqrt(eps), and at the usual rate that first step would hide all others."""

    def draw(self, request: Request) -> Tensor:
        rates = _test_time.LEARNING_RATE.draw(request)
        if "states" not in request.dims:
            rates[:, : request.options["mini_batch_size"]] /= 100
        return rates

    def hard_values(self, tensor: Tensor, options: Mapping[str, Any]) -> dict[str, Tensor]:
        first, rest = tensor.tensor_split([options["mini_batch_size"]], 1)
        usual = torch.cat((first * 100, rest), 1)
        return {"the usual rate from a zero state": usual} if options["initial_state"] is None else {}


def _state_shape(given: Arguments) -> tuple[int, ...]:
    heads, head_dim = given["w"].shape
    return heads, head_dim + 1, head_dim


@register_kernel(
    formula="W_t = W - eta_t sum_{i <= t} grad |LN([k_i 1] W) - (v_i - k_i)|^2 / 2, "
    "over the mini-batch that began at W; o = y + LN(y) for y = [q / sqrt(head_dim) 1] W_t",
    **with_state(
        _state_shape,
        _test_time.MODELS,
        _test_time.CHECKS,
        {**_test_time.MEMORY_INPUTS, "eta": _Rates()},
        gates=["eta"],
        options={"eps": _test_time.EPS, "mini_batch_size": _test_time.MINI_BATCH},
        sized_by=["mini_batch_size"],
        widths=("head_dim",),
    ),
)
def ttt(
    q: Float[Tensor, "batch seq heads head_dim"],
    k: Float[Tensor, "batch seq heads head_dim"],
    v: Float[Tensor, "batch seq heads head_dim"],
    w: Float[Tensor, "heads head_dim"],
    b: Float[Tensor, "heads head_dim"],
    eta: Float[Tensor, "batch seq heads"],
    eps: float = 1e-6,
    mini_batch_size: int = 16,
    initial_state: Float[Tensor, "states heads head_dim+1 head_dim"] | None = None,
    output_final_state: bool = False,
    cu_seqlens: Int[Tensor, "boundaries"] | None = None,
) -> (
    Float[Tensor, "batch seq heads head_dim"]
    | tuple[Float[Tensor, "batch seq heads head_dim"], Float[Tensor, "states heads head_dim+1 head_dim"]]
):
    """Test-time training of a linear layer, whose weights and then bias are the state. `w` and `b` are its norm's.

    Every call starts a mini-batch, so calls add up to one long call only if they are cut at multiples of its size.
    """

    def train(layer: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        outputs = []
        for q, k, target, eta in zip(*(tensor.split(mini_batch_size, 2) for tensor in inputs), strict=True):
            pull, absorbed, deviation = loss_terms(k @ layer, target, w[:, None], b[:, None], eps)
            gradients = (pull - absorbed) / deviation
            outputs.append(q @ layer - eta * (q @ k.mT).tril() @ gradients)
            layer = layer - (eta[:, :, -1:] * k).mT @ gradients
        return torch.cat(outputs, 2), layer

    # A last feature of 1 meets the bias.
    queries, keys = (F.pad(x, (0, 1), value=1.0) for x in (widened(q) * q.shape[-1] ** -0.5, widened(k)))
    if initial_state is None:
        initial_state = keys.new_zeros(sequence_count(q, cu_seqlens), *_state_shape({"w": w}))
    inputs = (queries, keys, widened(v) - k, eta[..., None])
    output, state = each_sequence(train, inputs, [widened(initial_state)], cu_seqlens)
    return results(with_own_norm(output, w, b, eps), state, v, output_final_state)
