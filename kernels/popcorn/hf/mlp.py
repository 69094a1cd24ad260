"""The forward of a gated MLP."""

from collections.abc import Callable
from typing import Any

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


def gate_of(mlp: Any) -> str | None:
    """The op that its activation belongs to, found by trying it, since transformers has many classes for each."""
    activation = getattr(mlp, "act_fn", None) or getattr(mlp, "activation_fn", None)
    if activation is None or any(True for _ in getattr(activation, "parameters", tuple)()):
        return None
    points = torch.linspace(-20, 20, 161, dtype=torch.float64, device="cpu")
    values = getattr(activation, "forward", activation)(points.clone())
    fits = (name for name, op in GATES.items() if torch.allclose(values, op.reference(points, 1.0), rtol=0, atol=1e-8))
    return next(fits, None)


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


def mlp_forward(stock: Any, gate_name: str, phi: bool, recompute: bool, lora: bool = False) -> Forward:
    if lora:
        return around_mlp(mlp_forward(stock, gate_name, phi, recompute), gate_name)
    gate = GATES[gate_name]

    def forward(self: Any, x: Any = None, hidden_states: Any = None) -> Any:
        x = hidden_states if x is None else x
        a, b = self.gate_up_proj(x).chunk(2, -1) if phi else (self.gate_proj(x), self.up_proj(x))
        product, down = gate(a, b), self.down_proj
        if torch.compiler.is_compiling() or not product.requires_grad:
            return down(product)
        if (recompute or settings.objective.name == "memory") and _may_recompute(down, product):
            return _Down.apply(product, operand(down.weight), a, b, gate)
        return down(product)

    return forward
