"""Launchers and autograd for the rotary ops. A result keeps its input's layout, so no transpose costs a copy."""

import functools
from typing import Any

import torch
from torch import Tensor

from popcorn.backends.popcorn import configs
from popcorn.backends.popcorn.rotary_kernels import rotate
from popcorn.kernels._adapting import refuse_second_order

_NO_STRIDES = (0, 0, 0, 1)


@functools.cache
def tile(q_heads: int, k_heads: int, half: int) -> tuple[int, int, int, int]:
    """Warps, heads of q and of k in one step, and the block that covers half a head."""
    block = 1 << max(half - 1, 1).bit_length()
    most = max(1, configs.ROTARY.block // block)
    q_rows, k_rows = (min(most, 1 << max(heads - 1, 0).bit_length()) for heads in (q_heads, k_heads))
    return max(1, configs.ROTARY.warps * q_rows // most), q_rows, k_rows, block


def _rope(q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor, backward: bool) -> tuple[Tensor, Any]:
    q_strides, k_strides = q.stride(), _NO_STRIDES if k is None else k.stride()
    if q_strides[3] != 1 or k_strides[3] != 1:
        q, k = (None if x is None else x.clone(memory_format=torch.contiguous_format) for x in (q, k))  # type: ignore[assignment]
        q_strides, k_strides = q.stride(), _NO_STRIDES if k is None else k.stride()
    batch, q_heads, seq, dim = q.shape
    new_q, new_q_strides = _fresh(q)
    new_k, new_k_strides = (None, _NO_STRIDES) if k is None else _fresh(k)
    k_heads = 0 if k is None else k.shape[1]
    warps, q_rows, k_rows, block = tile(q_heads, k_heads, dim // 2)
    rotate.launch(
        batch * seq, warps, q, k, new_q, new_k, cos.contiguous(), sin.contiguous(),
        *q_strides[:3], *k_strides[:3], *new_q_strides[:3], *new_k_strides[:3], 0 if cos.shape[0] == 1 else seq * dim,
        seq, q_heads, k_heads, dim, dim // 2, True, False, backward, q_rows, k_rows, block,
    )  # fmt: skip
    return new_q, new_k


def _fresh(x: Tensor) -> tuple[Tensor, tuple[int, ...]]:
    new = torch.empty_like(x)
    strides = new.stride()
    if strides[3] != 1:
        # An input with zero strides does not say which axis is innermost.
        new = x.new_empty(x.shape)
        strides = new.stride()
    return new, strides


def _rotary(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, backward: bool) -> Tensor:
    if x.stride(3) != 1:
        x = x.clone(memory_format=torch.contiguous_format)
    batch, seq, heads, dim = x.shape
    half = cos.shape[1]
    x_batch, x_seq, x_head, _ = x.stride()
    y, (y_batch, y_seq, y_head, _) = _fresh(x)
    warps, rows, _, block = tile(heads, 0, half)
    rotate.launch(
        batch * seq, warps, x, None, y, None, cos.contiguous(), sin.contiguous(),
        x_batch, x_head, x_seq, 0, 0, 0, y_batch, y_head, y_seq, 0, 0, 0, 0,
        seq, heads, 0, dim, half, False, interleaved, backward, rows, 1, block,
    )  # fmt: skip
    return y


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        learned = any(ctx.needs_input_grad[2:])
        ctx.save_for_backward(cos, sin, *((q, k) if learned else ()))
        ctx.set_materialize_grads(False)
        return _rope(q, k, cos, sin, False)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_second_order()
        cos, sin, *inputs = ctx.saved_tensors
        dq, dk = (dy if needed else None for dy, needed in zip(incoming, ctx.needs_input_grad, strict=False))
        if dq is not None:
            dq, dk = _rope(dq, dk, cos, sin, True)
        elif dk is not None:
            dk = _rope(dk, None, cos, sin, True)[0]
        dcos = dsin = None
        # Learned tables are rare, so plain torch serves them.
        if used := [(x.float(), dy) for x, dy in zip(inputs, incoming, strict=False) if dy is not None]:
            half = cos.shape[-1] // 2
            turned = [(torch.cat((-x[..., half:], x[..., :half]), -1), dy) for x, dy in used]
            dcos, dsin = (torch.stack([(x * dy).sum(1) for x, dy in pairs]).sum(0) for pairs in (used, turned))
            dcos, dsin = dcos.sum_to_size(cos.shape), dsin.sum_to_size(sin.shape)
        return dq, dk, dcos, dsin


class _Rotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
        ctx.save_for_backward(cos, sin, x if any(ctx.needs_input_grad[1:]) else None)
        ctx.interleaved = interleaved
        return _rotary(x, cos, sin, interleaved, False)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_order()
        cos, sin, x = ctx.saved_tensors
        dx = _rotary(dy, cos, sin, ctx.interleaved, True) if ctx.needs_input_grad[0] else None
        if x is None:
            return dx, None, None, None
        end = 2 * cos.shape[1]
        pair = (slice(0, end, 2), slice(1, end, 2)) if ctx.interleaved else (slice(end // 2), slice(end // 2, end))
        x1, x2, dy1, dy2 = (tensor[..., columns].float() for tensor in (x, dy) for columns in pair)
        return dx, (dy1 * x1 + dy2 * x2).sum((0, 2)), (dy2 * x1 - dy1 * x2).sum((0, 2)), None


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Any:
    if torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or cos.requires_grad or sin.requires_grad):
        return _Rope.apply(q, k, cos, sin)
    return _rope(q, k, cos, sin, False)


def rotary_embedding(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Any:
    if torch.is_grad_enabled() and (x.requires_grad or cos.requires_grad or sin.requires_grad):
        return _Rotary.apply(x, cos, sin, bool(interleaved))
    return _rotary(x, cos, sin, bool(interleaved), False)
