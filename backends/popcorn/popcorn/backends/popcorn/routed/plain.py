"""A mixture of experts in plain torch, around its grouped product."""

from typing import Any

import torch
from torch import Tensor

from popcorn.kernels._adapting import dense, library_call
from popcorn.kernels.linear._experts import Gate, sorted_choices


def grouped_mm(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """Rows past the last end are left unwritten."""
    return torch._grouped_mm(left, right, ends)


def stacked(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Dense and aligned, with each matrix as it is or transposed, whichever needs no copy."""
    return dense(weight.mT.to(dtype)).mT if is_transposed(weight) else dense(weight.to(dtype))


def is_transposed(weight: Tensor) -> bool:
    return not weight.is_contiguous() and weight.mT.is_contiguous()


def _linear(rows: Tensor, weight: Tensor, bias: Tensor | None, ends: Tensor, membership: Tensor | None) -> Tensor:
    result = grouped_mm(rows, stacked(weight, rows.dtype).mT, ends)
    # A product sums the bias's gradient in float32 and in a fixed order, which indexing would not.
    return result if bias is None or membership is None else result.addmm(membership, bias.to(rows.dtype))


@library_call
def experts(
    x: Tensor,
    choices: Tensor,
    shares: Tensor,
    gate_up_weight: Tensor,
    down_weight: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    *options: Any,
) -> Tensor:
    count, hidden_width, top_k = len(down_weight), x.shape[-1], choices.shape[-1]
    with torch.autocast(x.device.type, enabled=False):
        order, ends = sorted_choices(choices, count)
        places, membership = order.argsort(), None
        strays = (torch.arange(len(order), device=x.device) >= ends[-1])[:, None]
        if gate_up_bias is not None or down_bias is not None:
            membership = (choices.flatten()[order, None] == torch.arange(count, device=x.device)).bfloat16()
        copies = x.reshape(-1, 1, hidden_width).bfloat16().expand(-1, top_k, -1).flatten(0, 1)
        # Each mask also clears what the product before it, forward or backward, left unwritten.
        rows = _Permuted.apply(copies, order, places).masked_fill_(strays, 0)
        projected = _linear(rows, gate_up_weight, gate_up_bias, ends, membership)
        hidden = Gate(*options).apply(projected.masked_fill(strays, 0).float()).bfloat16().masked_fill(strays, 0)
        results = _linear(hidden, down_weight, down_bias, ends, membership).masked_fill(strays, 0)
        by_choice = _Permuted.apply(results, places, order).view(*choices.shape, hidden_width)
        return (by_choice * shares.float()[..., None]).sum(-2).bfloat16()  # type: ignore[no-any-return]


class _Permuted(torch.autograd.Function):
    """Its backward gathers too, where indexing's would sort and add."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        return rows.index_select(0, order)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return upstream.index_select(0, ctx.saved_tensors[0]), None, None
