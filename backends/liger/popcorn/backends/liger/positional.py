"""Liger's rotary embeddings."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from liger_kernel.ops.llama4_rope import llama4_rope_forward
from liger_kernel.ops.qwen2vl_mrope import qwen2vl_mrope_backward, qwen2vl_mrope_forward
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


class _Rotation(torch.autograd.Function):
    """`rotate` takes whether to turn back, then q, k and the tables. A rotation's gradient is its inverse."""

    @staticmethod
    def forward(ctx: Any, rotate: Callable[..., Any], q: Tensor, k: Tensor, *tables: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(*tables)
        ctx.rotate = rotate
        new_q, new_k = rotate(False, q, k, *tables)
        return new_q.detach(), new_k.detach()

    @staticmethod
    def backward(ctx: Any, dq: Tensor, dk: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_order()
        tables = ctx.saved_tensors
        return None, *ctx.rotate(True, dq, dk, *tables), *[None] * len(tables)


@library_call
def llama4_rope(q: Tensor, k: Tensor, freqs: Tensor) -> Any:
    def rotate(back: bool, q: Tensor, k: Tensor, table: Tensor) -> Any:
        return llama4_rope_forward(private_copy(q), private_copy(k), table, imag_sign=-1.0 if back else 1.0)

    # The kernel is written for a complex64 table.
    return _Rotation.apply(rotate, q, k, freqs.float())


@library_call
def qwen2vl_mrope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, mrope_section: Sequence[int]) -> Any:
    def rotate(back: bool, q: Tensor, k: Tensor, *tables: Tensor) -> Any:
        kernel = qwen2vl_mrope_backward if back else qwen2vl_mrope_forward
        return kernel(_token_major_copy(q), _token_major_copy(k), *tables, mrope_section)[:2]

    dtype = torch.promote_types(torch.promote_types(q.dtype, k.dtype), cos.dtype)
    return _Rotation.apply(rotate, q, k, cos.to(dtype).contiguous(), sin.to(dtype).contiguous())
