"""A gated MLP with low-rank adapters. Of its wide tensors it keeps the two projections, and rebuilds their gate."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from popcorn.backends.popcorn import configs, glu
from popcorn.backends.popcorn.lora.projections import Group, filled, flat, unflat, wanted_dtypes, without_autocast
from popcorn.kernels._adapting import needs_grad, refuse_second_order
from popcorn.kernels.linear._lora import shared_dtype


class State(NamedTuple):
    """What is known once the gate and up projections are done, which is all that the backward reads."""

    rows: Tensor
    low: Tensor
    gate: Tensor
    up: Tensor
    first: Group
    down: Group

    @staticmethod
    def of(x: Tensor, parameters: Sequence[Tensor], scale: float) -> "State":
        dtype = shared_dtype(x, *parameters[::3])
        first, rows = Group.of(parameters[:6], scale, dtype), flat(x, dtype)
        low, (gate, up) = first.shrink(rows), first.unwritten(rows.shape[:1])
        first.fill((gate, up), rows, low)
        return State(rows, low, gate, up, first, Group.of(parameters[6:], scale, dtype))

    @staticmethod
    def resumed(
        x: Tensor, parameters: Sequence[Tensor], scale: float, low: Tensor, gate: Tensor, up: Tensor
    ) -> "State":
        first, down = (Group.of(part, scale, gate.dtype) for part in (parameters[:6], parameters[6:]))
        return State(flat(x, gate.dtype), low, gate, up, first, down)

    def fill(self, y: Tensor, gelu: bool) -> None:
        hidden = glu._forward(self.gate, self.up, gelu)
        self.down.fill((y,), hidden, self.down.shrink(hidden))

    def gradients(
        self, dy: Tensor, gelu: bool, for_x: bool, wanted: Sequence[torch.dtype | None]
    ) -> list[Tensor | None]:
        """Of x and of each parameter."""
        rows, low, gate, up, first, down = self
        found: list[Tensor | None] = [None] * 10
        with without_autocast(dy.device):
            upstream = [flat(dy, rows.dtype)]
            of_low = down.low_gradient(upstream)
            if any(wanted[6:]):
                hidden = glu._forward(gate, up, gelu)
                found[7:] = down.parameter_gradients(upstream, hidden, hidden, down.shrink(hidden), of_low, wanted[6:])
                del hidden
            if for_x or any(wanted[:6]):
                upstream = _gate_gradients(gate, up, down.input_gradient(upstream, of_low), gelu)
                of_low = first.low_gradient(upstream)
                found[0] = unflat(first.input_gradient(upstream, of_low), dy.shape[:-1]) if for_x else None
                found[1:7] = first.parameter_gradients(upstream, rows, rows, low, of_low, wanted[:6])
        return found


def _gate_gradients(gate: Tensor, up: Tensor, of_hidden: Tensor, gelu: bool) -> list[Tensor]:
    """The gate's takes the place of `of_hidden`: a program reads its block before it writes there."""
    of_up, count = torch.empty_like(up), gate.numel()
    block, _, warps, _, _ = configs.GLU_BACKWARD
    glu.backward.launch(
        -(-count // block), warps, gate, up, of_hidden, of_hidden, of_up, 0, 0, 0, count, gelu, True, block
    )
    return [of_hidden, of_up]


class _Mlp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, remaining: list[Any], scale: float, gelu: bool, x: Tensor, *parameters: Tensor) -> Tensor:
        state = State.of(x, parameters, scale)
        ctx.scale, ctx.gelu, ctx.wanted = scale, gelu, wanted_dtypes(parameters)
        ctx.save_for_backward(*state[:4], *state.down.operands, *state.first.operands)
        y = state.rows.new_empty(x.shape)
        remaining.append(lambda: state.fill(y, gelu))
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_order()
        rows, low, gate, up, *operands = ctx.saved_tensors
        state = State(rows, low, gate, up, Group(operands[3:], ctx.scale), Group(operands[:3], ctx.scale))
        return None, None, None, *state.gradients(dy, ctx.gelu, ctx.needs_input_grad[3], ctx.wanted)


def forward(x: Tensor, parameters: Sequence[Tensor], scale: float, gelu: bool) -> tuple[Tensor, State]:
    state = State.of(x, parameters, scale)
    state.fill(y := state.rows.new_empty(x.shape), gelu)
    return y, state


def lora_mlp(
    x: Tensor,
    gate_weight: Tensor,
    gate_a: Tensor,
    gate_b: Tensor,
    up_weight: Tensor,
    up_a: Tensor,
    up_b: Tensor,
    down_weight: Tensor,
    down_a: Tensor,
    down_b: Tensor,
    scale: float,
    gate: str,
) -> Any:
    parameters = (gate_weight, gate_a, gate_b, up_weight, up_a, up_b, down_weight, down_a, down_b)
    if needs_grad(x, *parameters):
        return filled(_Mlp, scale, gate == "geglu", x, *parameters)
    return forward(x, parameters, scale, gate == "geglu")[0]
