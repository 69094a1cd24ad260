"""FLA's running sums, gates and reductions."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fla.ops import utils
from fla.ops.common.gate import chunk_gate_cumsum_bwd, chunk_gate_cumsum_fwd
from fla.ops.kda.gate import fused_kda_gate
from popcorn.backends.fla.prepared import prepared, real
from popcorn.kernels._adapting import needs_grad
from popcorn.kernels.sequence._sequences import from_chunks, in_chunks


class _RunningSum(torch.autograd.Function):
    """The gradient of a running sum is the same kernel run the other way."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, kernel: Callable[..., Tensor], reverse: bool) -> Tensor:
        ctx.opposite = partial(kernel, reverse=not reverse)
        return kernel(x, reverse=reverse)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return ctx.opposite(upstream), None, None


def _running_sum(kernel: Callable[..., Tensor], x: Tensor, reverse: bool, scale: float | None, head_first: bool) -> Any:
    kernel = partial(kernel, scale=real(scale), output_dtype=None)
    if not head_first:
        return _RunningSum.apply(x, kernel, reverse)
    # Each head becomes a sequence of its own, which takes no copy.
    return _RunningSum.apply(x.flatten(0, 1)[:, :, None], kernel, reverse).view(x.shape)


@prepared
def chunk_global_cumsum(s: Tensor, reverse: bool, scale: float | None, head_first: bool) -> Any:
    return _running_sum(utils.chunk_global_cumsum, s, reverse, scale, head_first)


@prepared
def chunk_local_cumsum(g: Tensor, chunk_size: int, reverse: bool, scale: float | None, head_first: bool) -> Any:
    return _running_sum(partial(utils.chunk_local_cumsum, chunk_size=chunk_size), g, reverse, scale, head_first)


@prepared
def kda_gate(g: Tensor, A_log: Tensor, dt_bias: Tensor | None, lower_bound: float | None) -> Any:
    return fused_kda_gate(g, A_log, dt_bias, real(lower_bound))


class _GateSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, g: Tensor, A_log: Tensor, dt_bias: Tensor | None, options: dict[str, Any]) -> Any:
        ctx.save_for_backward(g, A_log, dt_bias)
        ctx.options = options
        return chunk_gate_cumsum_fwd(g, A_log, dt_bias, **options)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return *chunk_gate_cumsum_bwd(upstream, *ctx.saved_tensors, **ctx.options), None


@prepared
def kda_gate_cumsum(
    g: Tensor, A_log: Tensor, chunk_size: int, scale: float | None, dt_bias: Tensor | None, lower_bound: float | None
) -> Any:
    options = {"chunk_size": chunk_size, "scale": real(scale), "lower_bound": real(lower_bound), "output_dtype": None}
    return _GateSum.apply(g, A_log, dt_bias, options)


class _Logsumexp(torch.autograd.Function):
    """FLA has only the forward. The gradient is the softmax, which its float32 result gives in one step."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: float | None) -> Any:
        total, ctx.scale = utils.logsumexp_fwd(x, scale), 1.0 if scale is None else scale
        ctx.save_for_backward(x, total)
        return total.to(x.dtype, copy=True)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        x, total = ctx.saved_tensors
        softmax = torch.add(-total[..., None], x, alpha=ctx.scale).exp_()
        return torch.mul(softmax, upstream.float()[..., None] * ctx.scale, out=torch.empty_like(x)), None


@prepared
def logsumexp(x: Tensor, scale: float | None) -> Any:
    return _Logsumexp.apply(x, real(scale))


@prepared
def mean_pooling(x: Tensor, chunk_size: int) -> Any:
    return utils.mean_pooling(x, chunk_size)


def _inverses(A: Tensor, dtype: torch.dtype) -> Any:
    if A.shape[3] == 32:
        # The kernel for this size alone reads above the diagonal, where FLA's own callers keep zeros.
        columns, rows = torch.arange(32, device=A.device), torch.arange(A.shape[1], device=A.device) % 32
        A = A.masked_fill(columns >= rows[:, None, None], 0)
    return utils.solve_tril(A, output_dtype=dtype)


class _Inverses(torch.autograd.Function):
    """FLA has only the forward. For M = (I + A)^-1, the gradient of A is -M^T dM M^T below the diagonal."""

    @staticmethod
    def forward(ctx: Any, A: Tensor) -> Any:
        ctx.save_for_backward(inverses := _inverses(A, torch.float32))
        return inverses.to(A.dtype, copy=True)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        _, seq, _, size = upstream.shape
        M, dM = (in_chunks(each.float(), size).transpose(2, 3) for each in (*ctx.saved_tensors, upstream))
        with torch.autocast(upstream.device.type, enabled=False):
            return from_chunks((M.mT @ dM @ M.mT).tril_(-1).neg_().transpose(2, 3), seq)


@prepared
def solve_tril(A: Tensor) -> Any:
    return _Inverses.apply(A) if needs_grad(A) else _inverses(A, A.dtype)
