"""The forward and backward of `experts`. Of its wide tensors it keeps only the first projection."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from popcorn.backends.popcorn.routed import tiles
from popcorn.backends.popcorn.routed.plain import is_transposed, stacked
from popcorn.backends.popcorn.routed.products import TorchProducts, TritonProducts
from popcorn.backends.popcorn.routed.routing import Routing
from popcorn.kernels._adapting import dense, needs_grad, refuse_second_order
from popcorn.kernels._precision import common_dtype
from popcorn.kernels.linear._experts import Gate

Products = type[TritonProducts] | type[TorchProducts]


class Inputs(NamedTuple):
    x: Tensor
    choices: Tensor
    shares: Tensor
    gate_up_weight: Tensor
    down_weight: Tensor
    gate_up_bias: Tensor | None
    down_bias: Tensor | None

    @property
    def dtype(self) -> torch.dtype:
        return common_dtype(self.x, self.gate_up_weight, self.down_weight)

    def tiles(self, dtype: torch.dtype, training: bool) -> tiles.Tiles:
        """Training has one set of tiles, so that no length compiles again."""
        experts, hidden, intermediate = self.down_weight.shape
        few = not training and self.choices.numel() <= tiles.MOST_FEW_ROWS * experts
        return tiles.tiles_for(self.x.get_device(), dtype.itemsize == 2 and not (hidden | intermediate) % 16, few)

    def routing(self, height: int) -> Routing:
        return Routing.of(_flat(self.choices), _flat(self.shares.float()), self.down_weight.shape[0], height)


def _flat(tensor: Tensor) -> Tensor:
    return dense(tensor.reshape(tensor.shape[:-1].numel(), tensor.shape[-1]))


def _bias(bias: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return None if bias is None else dense(bias.to(dtype))


def forward(kind: Products, given: Inputs, gate: Gate, training: bool) -> tuple[Tensor, Tensor | None, Routing]:
    """The result, and for the backward the first projection and the routing."""
    dtype = given.dtype
    chosen = given.tiles(dtype, training)
    routing = given.routing(kind.height(chosen))
    products = kind(routing, chosen, gate)
    projected, hidden = products.gated(
        products.operand(_flat(given.x.to(dtype))), stacked(given.gate_up_weight, dtype),
        _bias(given.gate_up_bias, dtype), training,
    )  # fmt: skip
    rows = products.times(hidden, stacked(given.down_weight, dtype))
    del hidden
    return routing.combine(rows, _bias(given.down_bias, dtype), rows.new_empty(given.x.shape)), projected, routing


def backward(
    kind: Products, given: Inputs, gate: Gate, projected: Tensor, routing: Routing, dy: Tensor, wanted: Sequence[bool]
) -> list[Tensor | None]:
    """A gradient for each of the inputs that is `wanted`. A weight's is laid out as the weight is."""
    for_x, _, for_shares, for_gate_up, for_down, for_gate_up_bias, for_down_bias = wanted
    dtype, dy = projected.dtype, _flat(dy)
    found: list[Tensor | None] = [None] * len(given)
    if for_down_bias and given.down_bias is not None:
        found[6] = routing.bias_gradient(dy, True, given.down_bias.dtype)
    if not any(wanted[:6]):
        return found
    products = kind(routing, given.tiles(dtype, True), gate)
    upstream = products.operand(dy)
    of_projected, hidden, partial = products.ungated(upstream, stacked(given.down_weight, dtype).mT, projected)
    if for_shares:
        found[2] = routing.share_gradient(partial, dy, _bias(given.down_bias, dtype)).view(given.shares.shape)
    if for_down:
        transposed = is_transposed(given.down_weight)
        gradient = products.outer(hidden, upstream, not transposed, given.down_weight.dtype)
        found[4] = gradient.mT if transposed else gradient
    del hidden, upstream, partial
    if for_x:
        rows = products.times(of_projected, stacked(given.gate_up_weight, dtype).mT)
        found[0] = routing.combine(rows, None, given.x.new_empty(given.x.shape))
        del rows
    if for_gate_up_bias and given.gate_up_bias is not None:
        found[5] = routing.bias_gradient(of_projected, False, given.gate_up_bias.dtype)
    if for_gate_up:
        transposed, x = is_transposed(given.gate_up_weight), products.operand(_flat(given.x.to(dtype)))
        gradient = products.outer(of_projected, x, transposed, given.gate_up_weight.dtype)
        found[3] = gradient.mT if transposed else gradient
    return found


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kind: Products, gate: Gate, *inputs: Any) -> Tensor:
        y, projected, routing = forward(kind, Inputs(*inputs), gate, True)
        ctx.kind, ctx.gate = kind, gate
        ctx.save_for_backward(projected, *inputs, *routing)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_order()
        projected, *saved = ctx.saved_tensors
        given, routing = Inputs(*saved[:7]), Routing(*saved[7:])
        return None, None, *backward(ctx.kind, given, ctx.gate, projected, routing, dy, ctx.needs_input_grad[2:])


def _run(kind: Products, arguments: Sequence[Any]) -> Any:
    given, gate = Inputs(*arguments[:7]), Gate(*arguments[7:])
    return _Experts.apply(kind, gate, *given) if needs_grad(*given) else forward(kind, given, gate, False)[0]


def experts(*arguments: Any) -> Any:
    return _run(TritonProducts, arguments)


def around_torch_products(*arguments: Any) -> Any:
    return _run(TorchProducts if arguments[0].numel() else TritonProducts, arguments)
