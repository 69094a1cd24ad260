"""Each op as a case of the one recurrence. `shared` is the rest of its arguments, as `chunked` names them."""

from typing import Any

from torch import Tensor

from popcorn.backends.popcorn.chunked.scan import chunked
from popcorn.kernels._adapting import library_call


@library_call
def gla(q: Tensor, k: Tensor, v: Tensor, g: Tensor, *shared: Any) -> Any:
    return chunked(q, k, v, g, None, *shared)


@library_call
def simple_gla(q: Tensor, k: Tensor, v: Tensor, g: Tensor, *shared: Any) -> Any:
    return chunked(q, k, v, g[..., None], None, *shared)


@library_call
def delta_rule(q: Tensor, k: Tensor, v: Tensor, beta: Tensor, *shared: Any) -> Any:
    return chunked(q, k, v, None, beta[..., None], *shared)


@library_call
def gated_delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, *shared: Any) -> Any:
    return chunked(q, k, v, g[..., None], beta[..., None], *shared)


@library_call
def kda(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, *shared: Any) -> Any:
    return chunked(q, k, v, g, beta[..., None], *shared)
