"""The forward of a gated MLP."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from popcorn.call.settings import settings
from popcorn.hf.lora import around_mlp
from popcorn.hf.swap import Forward, is_plain
from popcorn.kernels import geglu, swiglu
from popcorn.nn.operand import operand, operand_dtype
from popcorn.torch_private import saving_hooks

GATES = {"swiglu": swiglu, "geglu": geglu}
# A smaller product is not worth another launch.
FEWEST_RECOMPUTED_ELEMENTS = 2**25


class MlpForm(NamedTuple):
    """The names of its projections. With no `up`, `gate` gives both halves. Pickles name this class.

    `limit` names the number at which the gate is clamped from above, and the other half on both sides.
    """

    gate: str = "gate_proj"
    up: str | None = "up_proj"
    down: str = "down_proj"
    gate_last: bool = False
    limit: str | None = None


class _Down(torch.autograd.Function):
    """The down projection, keeping the gate's inputs, which are held anyway, in place of the gate's result."""

    @staticmethod
    def forward(ctx: Any, product: Tensor, weight: Tensor, a: Tensor, b: Tensor, gate: Callable[..., Any]) -> Tensor:
        ctx.save_for_backward(weight, a, b)
        ctx.gate = gate
        return F.linear(product, weight)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        weight, a, b = ctx.saved_tensors
        dweight = dy.reshape(-1, dy.shape[-1]).T @ ctx.gate(a, b).reshape(-1, a.shape[-1])
        return dy @ weight if ctx.needs_input_grad[0] else None, dweight, None, None, None


def _may_recompute(down: Any, product: Tensor) -> bool:
    plain = type(down) is torch.nn.Linear and is_plain(down) and type(down.weight) is torch.nn.Parameter
    return (
        plain
        and down.bias is None
        and down.weight.requires_grad
        and operand_dtype(down.weight) is product.dtype
        and product.numel() >= FEWEST_RECOMPUTED_ELEMENTS
        # A checkpoint holds nothing anyway, and its recomputation may not see the block's objective.
        and not saving_hooks(True)
    )


def mlp_forward(
    stock: Any, gate_name: str, phi: bool, recompute: bool, lora: bool = False, form: MlpForm | None = None
) -> Forward:
    """Pickles from earlier releases have `phi` in place of a form."""
    own = form or (MlpForm("gate_up_proj", None) if phi else MlpForm())
    if lora:
        return around_mlp(mlp_forward(stock, gate_name, phi, recompute, False, own), gate_name, own == MlpForm())
    gate = GATES[gate_name]

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        (x,) = *args, *kwargs.values()
        a = getattr(self, own.gate)(x)
        a, b = a.chunk(2, -1)[:: -1 if own.gate_last else 1] if own.up is None else (a, getattr(self, own.up)(x))
        if own.limit:
            limit = getattr(self, own.limit)
            a, b = a.clamp(max=limit), b.clamp(-limit, limit)
        product, down = gate(a, b), getattr(self, own.down)
        if torch.compiler.is_compiling() or not product.requires_grad:
            return down(product)
        if (recompute or settings.objective.name == "memory") and _may_recompute(down, product):
            return _Down.apply(product, operand(down.weight), a, b, gate)
        return down(product)

    return forward
