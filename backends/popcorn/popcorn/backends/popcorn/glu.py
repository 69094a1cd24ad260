"""SwiGLU and GeGLU. Both are `a * sigmoid(u(a)) * b`, since `(1 + tanh(v)) / 2` is `sigmoid(2 * v)`."""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from popcorn.backends.popcorn import configs
from popcorn.backends.popcorn.language import read, sigmoid, write
from popcorn.backends.popcorn.launch import MOST_PLANS, Kernel, Plan
from popcorn.backends.popcorn.rows import as_rows, fresh_like
from popcorn.kernels._adapting import refuse_second_order

_LINEAR = tl.constexpr(1.5957691216057308)  # 2 * sqrt(2 / pi)
_CUBIC = tl.constexpr(1.5957691216057308 * 0.044715)


@triton.jit
def _place(width: int, BLOCK: tl.constexpr, FLAT: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's row, its columns and their mask. FLAT treats the whole tensor as one row."""
    program = tl.program_id(0)
    row = 0
    if not FLAT:
        blocks = (width + BLOCK - 1) // BLOCK
        row = (program // blocks).to(tl.int64)
        program = program % blocks
    column = program.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    return row, column, column < width


@triton.jit
def _share(a: tl.tensor, GELU: tl.constexpr) -> tl.tensor:
    if GELU:
        a = a * (_LINEAR + _CUBIC * a * a)
    return sigmoid(a)


@Kernel
def forward(
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    y_ptr: tl.tensor,
    a_stride: int,
    b_stride: int,
    width: int,
    GELU: tl.constexpr,
    FLAT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, column, mask = _place(width, BLOCK, FLAT)
    a = read(a_ptr + row * a_stride + column, mask)
    b = read(b_ptr + row * b_stride + column, mask)
    write(y_ptr + row * width + column, a * _share(a, GELU) * b, mask)


@Kernel
def backward(
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    da_ptr: tl.tensor,
    db_ptr: tl.tensor,
    a_stride: int,
    b_stride: int,
    dy_stride: int,
    width: int,
    GELU: tl.constexpr,
    FLAT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, column, mask = _place(width, BLOCK, FLAT)
    a = read(a_ptr + row * a_stride + column, mask)
    dy = read(dy_ptr + row * dy_stride + column, mask)
    share = _share(a, GELU)
    if da_ptr is not None:
        b = read(b_ptr + row * b_stride + column, mask)
        slope = a * share * (1.0 - share)
        if GELU:
            slope *= _LINEAR + 3.0 * _CUBIC * a * a
        write(da_ptr + row * width + column, dy * b * (share + slope), mask)
    if db_ptr is not None:
        write(db_ptr + row * width + column, dy * a * share, mask)


def _strided(tensors: tuple[Tensor, ...], block: int) -> tuple[int, tuple[Tensor, ...], tuple[int, ...]]:
    """The programs, the tensors, and their strides followed by the width."""
    width = tensors[0].shape[-1]
    rows, strides = zip(*(as_rows(tensor, width) for tensor in tensors), strict=True)
    return tensors[0].numel() // width * -(-width // block), rows, (*strides, width)


@functools.lru_cache(MOST_PLANS)
def flat_plan(count: int, gelu: bool) -> Plan:
    block, _, warps, _, _ = configs.GLU_FORWARD
    return forward.plan(-(-count // block), warps, 0, 0, count, gelu, True, block)


def _forward(a: Tensor, b: Tensor, gelu: bool) -> Tensor:
    flat = a.is_contiguous() and b.is_contiguous()
    y = torch.empty_like(a) if flat and a.dtype is b.dtype else fresh_like(a, torch.promote_types(a.dtype, b.dtype))
    if flat:
        forward.run(flat_plan(a.numel(), gelu), a, b, y)
    else:
        block, _, warps, _, _ = configs.GLU_FORWARD
        programs, rows, sizes = _strided((a, b), block)
        forward.launch(programs, warps, *rows, y, *sizes, gelu, False, block)
    return y


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, gelu: bool) -> Tensor:
        ctx.save_for_backward(a, b)
        ctx.gelu = gelu
        return _forward(a, b, gelu)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_order()
        a, b = ctx.saved_tensors
        da = fresh_like(a) if ctx.needs_input_grad[0] else None
        db = fresh_like(b) if ctx.needs_input_grad[1] else None
        block, _, warps, _, _ = configs.GLU_BACKWARD
        if a.is_contiguous() and b.is_contiguous() and dy.is_contiguous():
            count = a.numel()
            backward.launch(-(-count // block), warps, a, b, dy, da, db, 0, 0, 0, count, ctx.gelu, True, block)
        else:
            programs, rows, sizes = _strided((a, b, dy), block)
            backward.launch(programs, warps, *rows, da, db, *sizes, ctx.gelu, False, block)
        return da, db, None


def swiglu(a: Tensor, b: Tensor) -> Any:
    if torch.is_grad_enabled() and (a.requires_grad or b.requires_grad):
        return _Gate.apply(a, b, False)
    return _forward(a, b, False)


def geglu(a: Tensor, b: Tensor) -> Any:
    if torch.is_grad_enabled() and (a.requires_grad or b.requires_grad):
        return _Gate.apply(a, b, True)
    return _forward(a, b, True)
