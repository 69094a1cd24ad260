"""What the adapters of fused attention kernels share."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from popcorn import KERNELS
from popcorn.kernels._adapting import dense, library_call, refuse_second_order
from popcorn.kernels.attention._attend import Essential, aligned, autocast_dtype, last_rows


def attention_call(adapter: Callable[..., Any]) -> Callable[..., Any]:
    """`library_call`, which also leaves to the reference a call with under two keys, and so nothing to weigh."""
    on_device = library_call(adapter)

    @functools.wraps(adapter)
    def call(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Any:
        trivial = k.shape[-3] < 2 or v.numel() == 0
        return (KERNELS[adapter.__name__].reference if trivial else on_device)(q, k, v, *rest)

    return call


def operands(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """In autocast's dtype, and aligned."""
    if (dtype := autocast_dtype(q)) is not None:
        q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    return aligned(q), aligned(k), aligned(v)


def padded_queries(kernel: Callable[[Tensor], Tensor], call: Essential) -> Tensor:
    """For a causal kernel that needs a query at every key."""
    return last_rows(kernel(last_rows(call.q, call.k.shape[1])), call.q.shape[1])


def flash_options(
    causal: bool, softmax_scale: float | None, window_size: int | None, softcap: float | None
) -> dict[str, Any]:
    """FlashAttention's window counts the keys on each side of a query's own, and its soft cap is off at 0."""
    options = {"causal": causal, "softmax_scale": softmax_scale, "softcap": float(softcap or 0)}
    if window_size is None:
        return options
    reach = int(window_size) - 1
    return options | {"window_size": (reach, 0 if causal else reach)}


def _dense_gradients(gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    refuse_second_order()
    return tuple(None if gradient is None else dense(gradient) for gradient in gradients)


def output_of(result: Tensor | tuple[Tensor, ...]) -> Tensor:
    """Drops the logsumexp that some releases return too, and guards the backward."""
    output = result[0] if isinstance(result, tuple) else result
    if output.grad_fn is not None:
        output.grad_fn.register_prehook(_dense_gradients)
    return output
