"""The launchers and autograd of `norm_rope`. The backward finds each head's norm again, so nothing more is held."""

from typing import Any

import torch
from torch import Tensor

from popcorn import KERNELS
from popcorn.backends.popcorn import configs, norm_kernels
from popcorn.backends.popcorn import norm_rotary_kernels as kernels
from popcorn.backends.popcorn.rows import covering_block
from popcorn.kernels._adapting import needs_grad, private_copy, refuse_second_order


def _with_dense_heads(x: Tensor) -> Tensor:
    return x if x.stride(3) == 1 else private_copy(x)


def _fresh(x: Tensor) -> Tensor:
    """A token's heads lie together, as a projection gives them and as attention's kernels take them."""
    _, heads, seq, dim = x.shape
    return x.new_empty_strided(x.shape, (seq * heads * dim, dim, heads * dim, 1))


def _layout(q: Tensor, k: Tensor, cos: Tensor, eps: float, offset: float) -> tuple[int, tuple[Any, ...]]:
    """The tiles, and the scalars that end both kernels' arguments."""
    (batch, q_heads, seq, dim), k_heads = q.shape, k.shape[1]
    block = covering_block(dim // 2)
    rows = max(1, configs.NORM_ROTARY.block // block)
    tiles = sum(-(-batch * seq * heads // rows) for heads in (q_heads, k_heads))
    table_batch = seq * dim if len(cos) > 1 else 0
    return tiles, (table_batch, batch * seq, seq, eps, offset, q_heads, k_heads, dim // 2, rows, block)


def _prepared(q: Tensor, k: Tensor, *rest: Tensor) -> list[Tensor]:
    return [_with_dense_heads(q), _with_dense_heads(k), *(each.contiguous() for each in rest)]


def _forward(tensors: tuple[Tensor, ...], eps: float, offset: float) -> tuple[Tensor, Tensor]:
    q, k, *_, cos, _ = inputs = _prepared(*tensors)
    results, (tiles, scalars) = (_fresh(q), _fresh(k)), _layout(q, k, cos, eps, offset)
    kernels.forward.launch(
        tiles, configs.NORM_ROTARY.warps, *inputs, *results, *q.stride()[:3], *k.stride()[:3], *scalars
    )
    return results


class _NormRope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(*arguments[:6])
        ctx.options = arguments[6:]
        return _forward(arguments[:6], *ctx.options)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_order()
        q, k, q_weight, k_weight, cos, _ = inputs = _prepared(*ctx.saved_tensors)
        dense, dim = [*map(_with_dense_heads, upstream)], q.shape[3]
        tiles, scalars = _layout(q, k, cos, *ctx.options)
        programs = min(tiles, configs.capacity(q.get_device())[0] * configs.NORM_ROTARY.per_sm)
        dq, dk, partial = _fresh(q), _fresh(k), q.new_empty(2 * programs * dim, dtype=torch.float32)
        strides = [stride for each in (q, k, *dense) for stride in each.stride()[:3]]
        kernels.backward.launch(
            programs, configs.NORM_ROTARY.warps, *inputs, *dense, dq, dk, partial, *strides, *scalars
        )
        weights: list[Tensor | None] = [None, None]
        if any(ctx.needs_input_grad[2:4]):
            weights = [torch.empty_like(q_weight), torch.empty_like(k_weight)]
            block, rows, warps, _, _ = configs.PARTIAL_SUMS
            norm_kernels.sum_partials.launch(-(-dim // block), warps, partial, *weights, dim, programs, rows, block)
        return dq, dk, *weights, None, None, None, None


def norm_rope(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, cos: Tensor, sin: Tensor, eps: float, offset: float
) -> Any:
    tensors = (q, k, q_weight, k_weight, cos, sin)
    # Learned tables are rare, so plain torch serves them.
    if needs_grad(cos, sin) or not (q.numel() and k.numel()):
        return KERNELS["norm_rope"].reference(*tensors, eps, offset)
    if needs_grad(*tensors):
        return _NormRope.apply(*tensors, float(eps), float(offset))
    return _forward(tensors, float(eps), float(offset))
