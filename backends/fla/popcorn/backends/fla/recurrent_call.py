"""How FLA's chunked and fused recurrent kernels are called alike."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fla.utils import tensor_cache
from popcorn.kernels._adapting import dense, first_order, needs_grad
from popcorn.kernels.linear_attention._scan import spans_between

Kernel = Callable[..., Any]
# A model gives every layer the same boundaries, and this way only the first waits for them. Edits in place are noticed.
_on_host = tensor_cache(Tensor.tolist)


def checked_boundaries(cu_seqlens: Tensor | None, total: int) -> Tensor | None:
    """The kernels would follow wrong boundaries out of their tensors. A CUDA graph's capture cannot wait to look."""
    if cu_seqlens is None:
        return None
    if not (cu_seqlens.is_cuda and torch.cuda.is_current_stream_capturing()):
        spans_between(_on_host(cu_seqlens), total)
    return dense(cu_seqlens if cu_seqlens.dtype == torch.int32 else cu_seqlens.long())


def float_state(state: Tensor | None) -> Tensor | None:
    return None if state is None else dense(state.float())


def call(
    kernel: Kernel,
    tensors: tuple[Tensor, ...],
    softmax_scale: float | None,
    initial_state: Tensor | None,
    output_final_state: bool,
    cu_seqlens: Tensor | None,
    **options: Any,
) -> Any:
    """`tensors` are the kernel's leading arguments, queries first."""
    q, *others = tensors
    if softmax_scale is not None and softmax_scale <= 0:
        # Some of the kernels assert that it is positive.
        q, softmax_scale = q * softmax_scale, 1.0
    output, state = kernel(
        *map(dense, (q, *others)),
        scale=None if softmax_scale is None else float(softmax_scale),
        initial_state=float_state(initial_state),
        output_final_state=output_final_state,
        cu_seqlens=checked_boundaries(cu_seqlens, q.shape[1]),
        **options,
    )
    return (first_order(output), state) if output_final_state else first_order(output)


def call_delta(
    kernel: Kernel,
    tensors: tuple[Tensor, ...],
    softmax_scale: float | None,
    *shared: Any,
    normalize_qk: bool,
    **options: Any,
) -> Any:
    """`call` puts a scale that is not positive into the queries, whose norm would then keep only its sign."""
    q, *others = tensors
    if normalize_qk and softmax_scale is not None and softmax_scale < 0:
        q, softmax_scale = -q, -softmax_scale
    return call(kernel, (q, *others), softmax_scale, *shared, use_qk_l2norm_in_kernel=normalize_qk, **options)


def call_gated(
    kernel: Kernel, tensors: tuple[Tensor, ...], *shared: Any, gate: int, reads_first: bool = False, **options: Any
) -> Any:
    """`call` for a kernel that leaves rounding in the gradient of an idle gate, which is zero. `gate` is its place.

    A sequence's first gate is idle if it decays an empty state. Where a token `reads_first`, and only then decays the
    state, so is the last gate if no final state is asked for.
    """

    def without_idle_gates(*given: Tensor, **named: Any) -> Any:
        g, total = given[gate], given[gate].shape[1]
        first, last = named["initial_state"] is None, reads_first and not named["output_final_state"]
        if (first or last) and needs_grad(g):
            edges = torch.arange(total + 1, device=g.device) % total == 0
            if named["cu_seqlens"] is not None:
                edges.index_fill_(0, named["cu_seqlens"].long(), True)
            idle = edges[:-1] | edges[1:] if first and last else edges[:-1] if first else edges[1:]
            g = g.masked_fill(idle.view(total, *[1] * (g.dim() - 2)), 0)
        return kernel(*given[:gate], g, *given[gate + 1 :], **named)

    return call(without_idle_gates, tensors, *shared, **options)


def call_linear_attn(
    kernel: Kernel,
    tensors: tuple[Tensor, ...],
    normalize: bool,
    softmax_scale: float | None,
    initial_state: Tensor | None,
    output_final_state: bool,
    cu_seqlens: Tensor | None,
    initial_key_sum: Tensor | None,
) -> Any:
    """To normalise, FLA takes and gives a pair of states, and the second has an axis of one token."""

    def with_key_sum(*arguments: Tensor, initial_state: Tensor | None, **options: Any) -> Any:
        key_sum = None if initial_key_sum is None else initial_key_sum.float()[:, None]
        output, (state, key_sum) = kernel(*arguments, initial_state=(initial_state, key_sum), **options)
        return output, (state if state is None else first_order(state), first_order(key_sum).squeeze(1))

    shared = softmax_scale, initial_state, output_final_state, cu_seqlens
    result = call(with_key_sum if normalize else kernel, tensors, *shared, normalize=normalize)
    if not output_final_state:
        return result
    output, states = result
    return (output, *states) if normalize else (output, states, None)
