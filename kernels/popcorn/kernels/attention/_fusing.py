"""What the adapters of fused attention kernels share."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from popcorn import KERNELS
from popcorn.kernels._adapting import first_order, library_call
from popcorn.kernels._precision import common_dtype
from popcorn.kernels.attention._attend import Essential, aligned, last_rows, with_dense_gradient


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
    dtype = common_dtype(q, k, v)
    return aligned(q.to(dtype)), aligned(k.to(dtype)), aligned(v.to(dtype))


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


def output_of(result: Tensor | tuple[Tensor, ...]) -> Tensor:
    """Drops the logsumexp that some releases return too, and guards the backward."""
    return first_order(with_dense_gradient(result[0] if isinstance(result, tuple) else result))
