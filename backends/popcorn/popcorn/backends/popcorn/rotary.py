"""Launchers and autograd for the rotary ops. A result keeps its input's layout, so no transpose costs a copy."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from popcorn.backends.popcorn import configs
from popcorn.backends.popcorn.launch import MOST_PLANS, Plan
from popcorn.backends.popcorn.rotary_kernels import rotate
from popcorn.backends.popcorn.rows import covering_block
from popcorn.kernels._adapting import private_copy, refuse_second_order

# A tensor's shape and strides, as (batch, heads, seq, head_dim).
_Layout = tuple[tuple[int, ...], tuple[int, ...]]
_ABSENT: _Layout = ((0, 0, 0, 0), (0, 0, 0, 1))


def _result_strides(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, ...]:
    """Dense, with the outer axes in the input's order. An axis of size 1 keeps its stride, which means nothing."""
    result, step = list(strides), shape[3]
    for axis in sorted(range(3), key=lambda axis: (strides[axis] or math.inf, -axis)):
        if shape[axis] != 1:
            result[axis], step = step, step * shape[axis]
    return tuple(result)


@functools.lru_cache(MOST_PLANS)
def plan_for(
    q: _Layout, k: _Layout, tables: tuple[int, ...], interleaved: bool, backward: bool
) -> tuple[Plan, tuple[int, ...], tuple[int, ...]]:
    """The plan, and the strides of the two results. Tables with a batch axis hold each angle twice."""
    batch, q_heads, seq, dim = q[0]
    k_heads, doubled = k[0][1], len(tables) == 3
    half = tables[-1] // 2 if doubled else tables[-1]
    block = 1 << max(half - 1, 1).bit_length()
    # A head that is mostly passed through must not shrink the step.
    most = max(1, configs.ROTARY.block // max(block, covering_block(dim) // 2))
    q_rows, k_rows = (min(most, 1 << max(heads - 1, 0).bit_length()) for heads in (q_heads, k_heads))
    new_q, new_k = _result_strides(*q), _result_strides(*k)
    strides = (*q[1][:3], *k[1][:3], *new_q[:3], *new_k[:3], seq * dim if doubled and tables[0] > 1 else 0)
    constants = (q_heads, k_heads, dim, half, doubled, interleaved, backward, q_rows, k_rows, block)
    warps = max(1, configs.ROTARY.warps * q_rows // most)
    blocks = math.ceil(q_heads / q_rows) + math.ceil(k_heads / k_rows)
    return rotate.plan(batch * seq * blocks, warps, *strides, seq, *constants), new_q, new_k


def _rope(q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor, backward: bool) -> tuple[Tensor, Any]:
    q_layout, k_layout = (q.shape, q.stride()), _ABSENT if k is None else (k.shape, k.stride())
    if q_layout[1][3] != 1 or k_layout[1][3] != 1:
        return _rope(private_copy(q), None if k is None else private_copy(k), cos, sin, backward)
    plan, q_strides, k_strides = plan_for(q_layout, k_layout, cos.shape, False, backward)
    new_q = _fresh(q, q_layout, q_strides)
    new_k = None if k is None else _fresh(k, k_layout, k_strides)
    rotate.run(plan, q, k, new_q, new_k, cos.contiguous(), sin.contiguous())
    return new_q, new_k


def _fresh(x: Tensor, layout: _Layout, strides: tuple[int, ...]) -> Tensor:
    return torch.empty_like(x) if strides == layout[1] else x.new_empty_strided(layout[0], strides)


def _heads_first(values: tuple[int, ...]) -> tuple[int, ...]:
    return values[0], values[2], values[1], values[3]


def _rotary(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, backward: bool) -> Tensor:
    if x.stride(3) != 1:
        x = private_copy(x)
    shape, strides = x.shape, x.stride()
    plan, y_strides, _ = plan_for(
        (_heads_first(shape), _heads_first(strides)), _ABSENT, cos.shape, interleaved, backward
    )
    y = _fresh(x, (shape, strides), _heads_first(y_strides))
    rotate.run(plan, x, None, y, None, cos.contiguous(), sin.contiguous())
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
