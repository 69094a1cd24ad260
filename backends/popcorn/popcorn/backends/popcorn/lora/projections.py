"""Projections with low-rank adapters, as cuBLAS products in the base layer's dtype.

An autograd function here returns its results unwritten, and its caller fills them. torch saves a function's tensors
once it has returned, and a checkpoint's recomputation stops at the last one saved, so it skips what comes after.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from popcorn.kernels._adapting import needs_grad, refuse_second_order
from popcorn.kernels.linear._lora import cast, shared_dtype
from popcorn.torch_private import any_autocast

_CUBLAS_WIDENS = torch.__version__ >= "2.8" and not torch.version.hip
Gradients = list[Tensor | None]


def flat(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return cast(tensor, dtype).reshape(-1, tensor.shape[-1]).contiguous()


def unflat(rows: Tensor | None, leading: Sequence[int]) -> Tensor | None:
    return None if rows is None else rows.view(*leading, rows.shape[1])


def _outer(left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    """`left.T @ right` for a parameter of `dtype`. A wider one's must not pass through float16, which may overflow."""
    if dtype is not torch.float32 or left.dtype is dtype:
        return torch.mm(left.t(), right)
    half = left.dtype is torch.float16
    if left.is_cuda and _CUBLAS_WIDENS and not (half and torch.backends.cuda.matmul.allow_fp16_accumulation):
        return torch.mm(left.t(), right, out_dtype=dtype)
    return torch.mm(left.t().float(), right.float()) if half else torch.mm(left.t(), right)


class Group:
    """Projections that share an input. `operands` are their stacked As, then each one's weight and B.

    All are transposed, which also makes them views that outlast a new `parameter.data`.
    """

    def __init__(self, operands: Sequence[Tensor], scale: float) -> None:
        self.operands, self.scale = operands, scale
        self.a, self.weights, self.bs = operands[0], operands[1::2], operands[2::2]
        self._ranks = [b.shape[0] for b in self.bs]

    @staticmethod
    def of(parameters: Sequence[Tensor], scale: float, dtype: torch.dtype) -> "Group":
        """`parameters` are each projection's weight, A and B."""
        operands = [cast(parameters[1] if len(parameters) == 3 else torch.cat([*parameters[1::3]]), dtype).t()]
        for weight, b in zip(parameters[::3], parameters[2::3], strict=True):
            operands += cast(weight, dtype).t(), cast(b, dtype).t()
        return Group(operands, scale)

    def _each(self, stacked: Tensor, axis: int) -> Sequence[Tensor]:
        return (stacked,) if len(self.bs) == 1 else stacked.split_with_sizes(self._ranks, axis)

    def shrink(self, rows: Tensor) -> Tensor:
        return rows.new_empty(rows.shape[0], self.a.shape[1]).addmm_(rows, self.a, beta=0, alpha=self.scale)

    def unwritten(self, leading: Sequence[int]) -> list[Tensor]:
        return [weight.new_empty((*leading, weight.shape[1])) for weight in self.weights]

    def fill(self, results: Sequence[Tensor], rows: Tensor, low: Tensor) -> None:
        """The small term goes first, so that the large product's epilogue adds the two, with one rounding."""
        for result, weight, b, own in zip(results, self.weights, self.bs, self._each(low, 1), strict=True):
            written = result if result.dim() == 2 else result.view(-1, weight.shape[1])
            torch.mm(own, b, out=written).addmm_(rows, weight)

    def low_gradient(self, upstream: Sequence[Tensor]) -> Tensor:
        """With the scale, so that it is the gradient of the bare product with the As."""
        of_low = self.a.new_empty(upstream[0].shape[0], self.a.shape[1])
        for own, of_result, b in zip(self._each(of_low, 1), upstream, self.bs, strict=True):
            own.addmm_(of_result, b.t(), beta=0, alpha=self.scale)
        return of_low

    def input_gradient(self, upstream: Sequence[Tensor], of_low: Tensor | None) -> Tensor:
        """Without `of_low`, it leaves out the adapters' share."""
        total = None if of_low is None else torch.mm(of_low, self.a.t())
        for of_result, weight in zip(upstream, self.weights, strict=True):
            total = torch.mm(of_result, weight.t()) if total is None else total.addmm_(of_result, weight.t())
        assert total is not None
        return total

    def parameter_gradients(
        self,
        upstream: Sequence[Tensor],
        rows: Tensor,
        source: Tensor,
        low: Tensor,
        of_low: Tensor,
        wanted: Sequence[torch.dtype | None],
    ) -> Gradients:
        """The weights read `rows`, and the adapters `source`. `wanted` has the dtype of each parameter that trains."""
        found: Gradients = [None] * len(wanted)
        if any(for_as := wanted[1::3]):
            stacked = _outer(of_low, source, torch.float32 if torch.float32 in for_as else source.dtype)
            found[1::3] = [own if dtype else None for own, dtype in zip(self._each(stacked, 0), for_as, strict=True)]
        for at, of_result, own in zip(range(0, len(wanted), 3), upstream, self._each(low, 1), strict=True):
            if dtype := wanted[at]:
                found[at] = _outer(of_result, rows, dtype)
            if dtype := wanted[at + 2]:
                found[at + 2] = _outer(of_result, own, dtype)
        return found


def wanted_dtypes(parameters: Sequence[Tensor]) -> list[torch.dtype | None]:
    return [each.dtype if each.requires_grad else None for each in parameters]


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """A backward may run under another autocast than its forward's. Entering the context is slow, so most do not."""
    return torch.autocast(device.type, enabled=False) if any_autocast() else contextlib.nullcontext()


def filled(function: Any, *arguments: Any) -> Any:
    """Applies an autograd function, which puts the work that writes its results in a list."""
    remaining: list[Callable[[], None]] = []
    results = function.apply(remaining, *arguments)
    with torch.set_grad_enabled(False):
        remaining[0]()
    return results


def _begin(
    scale: float, x: Tensor, dropped: Tensor | None, parameters: Sequence[Tensor]
) -> tuple[Group, list[Tensor], Tensor, Tensor, Tensor]:
    dtype = shared_dtype(x, *parameters[::3])
    group, rows = Group.of(parameters, scale, dtype), flat(x, dtype)
    source = rows if dropped is None else flat(dropped, dtype)
    return group, group.unwritten(x.shape[:-1]), rows, source, group.shrink(source)


class _Projections(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, remaining: list[Any], scale: float, x: Tensor, dropped: Tensor | None, *parameters: Tensor
    ) -> tuple[Tensor, ...]:
        group, results, rows, source, low = _begin(scale, x, dropped, parameters)
        ctx.scale, ctx.apart, ctx.wanted = scale, dropped is not None, wanted_dtypes(parameters)
        ctx.save_for_backward(rows if ctx.apart and any(ctx.wanted[::3]) else None, source, low, *group.operands)
        remaining.append(lambda: group.fill(results, rows, low))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *of_results: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_order()
        rows, source, low, *operands = ctx.saved_tensors
        group, leading = Group(operands, ctx.scale), of_results[0].shape[:-1]
        for_x, for_dropped = ctx.needs_input_grad[2:4]
        with without_autocast(low.device):
            upstream = [flat(each, low.dtype) for each in of_results]
            of_low = group.low_gradient(upstream)
            of_x = group.input_gradient(upstream, None if ctx.apart else of_low) if for_x else None
            of_dropped = torch.mm(of_low, group.a.t()) if for_dropped else None
            found = group.parameter_gradients(upstream, rows if ctx.apart else source, source, low, of_low, ctx.wanted)
        return None, None, unflat(of_x, leading), unflat(of_dropped, leading), *found


def _project(scale: float, x: Tensor, dropped: Tensor | None, *parameters: Tensor) -> Any:
    if needs_grad(x, dropped, *parameters):
        return filled(_Projections, scale, x, dropped, *parameters)
    group, results, rows, _, low = _begin(scale, x, dropped, parameters)
    group.fill(results, rows, low)
    return tuple(results)


def lora_linear(x: Tensor, weight: Tensor, a: Tensor, b: Tensor, scale: float, dropped: Tensor | None) -> Any:
    return _project(scale, x, dropped, weight, a, b)[0]


def lora_qkv(
    x: Tensor,
    q_weight: Tensor,
    q_a: Tensor,
    q_b: Tensor,
    k_weight: Tensor,
    k_a: Tensor,
    k_b: Tensor,
    v_weight: Tensor,
    v_a: Tensor,
    v_b: Tensor,
    scale: float,
) -> Any:
    return _project(scale, x, None, q_weight, q_a, q_b, k_weight, k_a, k_b, v_weight, v_a, v_b)
