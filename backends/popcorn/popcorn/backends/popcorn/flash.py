"""Launches the flash attention kernels, for dense batches and for packed sequences."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from popcorn import KERNELS
from popcorn.backends.popcorn import configs
from popcorn.backends.popcorn.flash_kernels import STRIDE_UNIT, flash_forward, flash_key_gradients, flash_query_gradient
from popcorn.backends.popcorn.launch import Kernel
from popcorn.backends.popcorn.rows import covering_block, fresh_like
from popcorn.kernels._adapting import dense, needs_grad, refuse_second_order
from popcorn.kernels.attention._fusing import operands

_LOG2_E = math.log2(math.e)
# Offsets within a tile have 32 bits.
_LONGEST_TOKEN_STRIDE = 2**23


class _Options(NamedTuple):
    causal: bool
    scale: float | None
    window: int | None
    softcap: float | None


def _in_float32(number: float) -> float:
    """Neither 0 nor infinite there, since it multiplies both."""
    return min(max(float(number), 1e-30), 1e30)


class _Call:
    """What the kernels share. The inputs are [batch, seq, heads, width], or with `edges` [tokens, heads, width]."""

    def __init__(self, q: Tensor, k: Tensor, v: Tensor, edges: Tensor | None, options: _Options) -> None:
        causal, scale, window, softcap = options
        (*_, self.seq, self.q_heads, width), (*_, self.kv_seq, self.kv_heads, _) = q.shape, k.shape
        self.inputs, self._packed = (q, k, v, edges), edges is not None
        self._sequences = q.shape[0] if edges is None else edges.shape[0] - 1
        self.tokens = self.seq if self._packed else self.seq * self._sequences
        self.scale = width**-0.5 if scale is None else float(scale)
        everything, unit = max(self.seq, self.kv_seq), STRIDE_UNIT.value
        behind = everything if window is None else min(int(window) - 1, everything)
        self._scalars = (
            *[stride // unit for each in (q, k, v) for stride in (0, *each.stride())[-4:-1]],
            self._sequences, self.tokens, self.seq, self.kv_seq, self.q_heads, self.q_heads // self.kv_heads,
            behind, 0 if causal else behind,
            _in_float32(self.scale / (softcap or 1)), _in_float32((softcap or self.scale) * _LOG2_E),
        )  # fmt: skip
        self._constants = softcap is not None, width, covering_block(width)
        self.tiles = configs.attention_tiles(width, q.get_device())

    def launch(self, kernel: Kernel, tile: configs.Tile, length: int, heads: int, *own: Any) -> None:
        """`own` are the kernel's other tensors."""
        step, rows, warps, stages, _ = tile
        tiles = length // rows + self._sequences if self._packed else -(-length // rows) * self._sequences
        scale = () if kernel is flash_forward else (self.scale,)
        kernel.launch(
            tiles * heads, warps, *self.inputs, *own, *self._scalars, *scale, *self._constants, rows, step, stages
        )


def _forward(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, edges: Tensor | None, options: _Options
) -> tuple[Tensor, Tensor]:
    call = _Call(q, k, v, edges, options)
    out, lse = fresh_like(q), q.new_empty((call.q_heads, call.tokens), dtype=torch.float32)
    call.launch(flash_forward, call.tiles.forward, call.seq, call.q_heads, sinks, out, lse)
    return out, lse


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, edges: Tensor | None, options: _Options
    ) -> Tensor:
        out, lse = _forward(q, k, v, sinks, edges, options)
        ctx.save_for_backward(q, k, v, sinks, edges, out, lse)
        ctx.options = options
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_order()
        q, k, v, sinks, edges, out, lse = ctx.saved_tensors
        call = _Call(q, k, v, edges, ctx.options)
        dout, dq, dk, dv, dsinks = dense(dout), fresh_like(q), None, None, None
        pairs, exact = lse.new_empty(*lse.shape, 2), torch.empty_like(lse) if ctx.needs_input_grad[3] else None
        call.launch(flash_query_gradient, call.tiles.queries, call.seq, call.q_heads, out, dout, lse, pairs, dq, exact)
        if ctx.needs_input_grad[1] or ctx.needs_input_grad[2]:
            dk, dv = fresh_like(k), fresh_like(v)
            for results in ((dk, None), (None, dv)) if call.tiles.apart else ((dk, dv),):
                call.launch(flash_key_gradients, call.tiles.keys, call.kv_seq, call.kv_heads, dout, pairs, *results)
        if exact is not None:
            shares = (sinks.float()[:, None] * _LOG2_E - lse).exp2_()
            dsinks = shares.mul_(exact).sum(1).neg_().to(sinks.dtype)
        return dq, dk, dv, dsinks, None, None


def _readable(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-3) < _LONGEST_TOKEN_STRIDE else tensor.contiguous()


def _nothing_to_weigh(q: Tensor, k: Tensor) -> bool:
    return k.shape[-3] < 2 or q.numel() == 0


def _attend(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, edges: Tensor | None, options: _Options) -> Any:
    q, k, v = map(_readable, operands(q, k, v))
    sinks = None if sinks is None else dense(sinks)
    if needs_grad(q, k, v, sinks):
        return _Attention.apply(q, k, v, sinks, edges, options)
    return _forward(q, k, v, sinks, edges, options)[0]


def attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool,
    softmax_scale: float | None,
    window_size: int | None,
    softcap: float | None,
    sinks: Tensor | None,
    dropout_p: float,
) -> Any:
    if _nothing_to_weigh(q, k):
        return KERNELS["attn"].reference(q, k, v, causal, softmax_scale, window_size, softcap, sinks)
    return _attend(q, k, v, sinks, None, _Options(causal, softmax_scale, window_size, softcap))


def attn_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Tensor,
    causal: bool,
    softmax_scale: float | None,
    window_size: int | None,
    softcap: float | None,
    sinks: Tensor | None,
    dropout_p: float,
) -> Any:
    if _nothing_to_weigh(q, k):
        return KERNELS["attn_varlen"].reference(q, k, v, cu_seqlens, causal, softmax_scale, window_size, softcap, sinks)
    return _attend(q, k, v, sinks, dense(cu_seqlens), _Options(causal, softmax_scale, window_size, softcap))
