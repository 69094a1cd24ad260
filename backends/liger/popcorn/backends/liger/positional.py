"""Liger's rotary embedding."""

from typing import Any

import torch
from liger_kernel.ops.rope import rope_backward, rope_forward
from torch import Tensor

from popcorn.kernels._adapting import library_call, private_copy, refuse_second_order


def _token_major_copy(heads_first: Tensor) -> Tensor:
    """Liger rotates in place whatever is already in this layout, so this is the one copy that is made."""
    return private_copy(heads_first.transpose(1, 2)).transpose(1, 2)


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        # Liger computes in the tables' dtype.
        dtype = torch.promote_types(torch.promote_types(q.dtype, k.dtype), cos.dtype)
        new_q, new_k, cos, sin = rope_forward(_token_major_copy(q), _token_major_copy(k), cos.to(dtype), sin.to(dtype))
        ctx.save_for_backward(cos, sin)
        return new_q.detach(), new_k.detach()

    @staticmethod
    def backward(ctx: Any, dq: Tensor, dk: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_order()
        return *rope_backward(_token_major_copy(dq), _token_major_copy(dk), *ctx.saved_tensors), None, None


@library_call
def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Any:
    return _Rope.apply(q, k, cos, sin)
