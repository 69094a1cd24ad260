from typing import Any, Literal

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from popcorn import Projection, register_kernel
from popcorn.kernels import _float8
from popcorn.kernels._float8 import E4M3, E5M2, Rows, as_operand, quantised, rounded, scales_for
from popcorn.kernels._precision import common_dtype, widened
from popcorn.kernels.linear._float8_layers import empty_result, hard_values, sizes


def _activated(a: Tensor, gelu: bool) -> Tensor:
    return F.gelu(a, approximate="tanh") if gelu else F.silu(a)


def _through_activation(gradient: Tensor, a: Tensor, gelu: bool) -> Tensor:
    aten = torch.ops.aten
    found: Tensor = aten.gelu_backward(gradient, a, approximate="tanh") if gelu else aten.silu_backward(gradient, a)
    return found


class _Mlp(torch.autograd.Function):
    """`first` is the gate's weight above the up projection's. Each product is rounded to `dtype`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, first: Tensor, down: Tensor, gelu: bool, dtype: torch.dtype) -> Tensor:
        both = widened(_float8.output(as_operand(x, E4M3), as_operand(first, E4M3)).to(dtype))
        a, b = both.chunk(2, 1)
        hidden = quantised(_activated(a, gelu) * b, E4M3)
        ctx.save_for_backward(x, first, down, *quantised(both, E4M3), hidden.scales)
        ctx.gelu, ctx.dtype = gelu, dtype
        return _float8.output(hidden, as_operand(down, E4M3)).to(dtype)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        """It knows the gate's inputs only in float8, and computes the gate's result again from those."""
        x, first, down, values, scales, hidden_scales = ctx.saved_tensors
        for_x, for_first, for_down = ctx.needs_input_grad[:3]
        dy, down_rows, (a, b) = as_operand(upstream, E5M2), as_operand(down, E4M3), (values * scales).chunk(2, 1)
        activated, dx, dfirst, ddown = _activated(a, ctx.gelu), None, None, None
        if for_down:
            hidden = Rows(rounded(activated * b / hidden_scales, E4M3), hidden_scales)
            ddown = _float8.weight_gradient(dy, hidden).to(down.dtype)
        if for_x or for_first:
            dhidden = widened(_float8.input_gradient(dy, down_rows).to(ctx.dtype))
            dboth = torch.cat((_through_activation(dhidden * b, a, ctx.gelu), dhidden * activated), 1)
            # A bound on `dhidden`, times one on `a` and `b`. The format's headroom covers a slope of up to 1.13.
            reach = (dy.restored().abs() * down_rows.scales.T).sum(1, keepdim=True) * E4M3.ceiling
            bounded = scales_for(reach * (scales * E4M3.ceiling), E5M2)
            dboth = dboth / bounded
            if for_x:
                dx = _float8.input_gradient(Rows(rounded(dboth, E5M2), bounded), as_operand(first, E4M3))
                dx = dx.view(x.shape).to(x.dtype)
            if for_first:
                dfirst = _float8.weight_gradient(Rows(dboth, bounded), as_operand(x, E4M3)).to(first.dtype)
        return dx, dfirst, ddown, None, None


def _dims(hidden: int, intermediate: int) -> dict[str, int]:
    return {"hidden": hidden, "intermediate": intermediate}


@register_kernel(
    formula="down(activation(gate(x)) * up(x)), each a float8_linear; the backward sees e4m3(gate(x), up(x))",
    inputs=dict.fromkeys(("gate_weight", "up_weight", "down_weight"), Projection()),
    hard_values=hard_values("gate_weight", "up_weight", outlying=False),
    # Llama 3 8B, Llama 3.2 1B. Few of a token's values lie on a rounding's edge, so a fair check needs many.
    sizes=sizes(
        [_dims(4096, 14336), _dims(2048, 8192)],
        _dims(144, 1040),
        _dims(32, 48),
        {"gate": "geglu"},
        scratch=("...", "intermediate"),
    ),
    rows="...",
    empty_results=lambda given: empty_result(given, "down_weight"),
    emulates=True,
)
def float8_mlp(
    x: Float[Tensor, "... hidden"],
    gate_weight: Float[Tensor, "intermediate hidden"],
    up_weight: Float[Tensor, "intermediate hidden"],
    down_weight: Float[Tensor, "hidden intermediate"],
    gate: Literal["swiglu", "geglu"] = "swiglu",
) -> Float[Tensor, "... hidden"]:
    """A gated MLP in float8, which keeps only float8 for its backward. `gate` names the op that joins the first two."""
    dtype = common_dtype(x, gate_weight, up_weight, down_weight)
    y: Tensor = _Mlp.apply(x, torch.cat((gate_weight, up_weight)), down_weight, gate == "geglu", dtype)
    return y.view(x.shape).clone()
