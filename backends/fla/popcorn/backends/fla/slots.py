"""FLA's attention over slots. It keeps the slots' keys and values apart, and the keys transposed."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fla.ops.abc import chunk_abc
from fla.ops.gsa import chunk_gsa, fused_recurrent_gsa
from fla.ops.gsa.gate import fused_additive_gate
from popcorn.backends.fla.prepared import prepared, real
from popcorn.backends.fla.recurrent_call import checked_boundaries, float_state


def gated(
    kernel: Callable[..., Any],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    s: Tensor,
    g: Tensor,
    softmax_scale: float | None,
    initial_state: Tensor | None,
    output_final_state: bool,
    cu_seqlens: Tensor | None,
) -> Any:
    # The fused kernel shares heads only when it decodes, and the chunked one repeats them as is done here.
    if (group := q.shape[2] // k.shape[2]) > 1:
        k, v, s, g = (each.repeat_interleave(group, 2) for each in (k, v, s, g))
        initial_state = None if initial_state is None else initial_state.repeat_interleave(group, 1)
    pair = None
    if initial_state is not None:
        keys, values = initial_state.tensor_split([k.shape[3]], 3)
        pair = float_state(keys.mT), float_state(values)
    output, (keys, values) = kernel(
        *(q, k, v, s, g),
        scale=real(softmax_scale),
        initial_state=pair,
        output_final_state=output_final_state,
        cu_seqlens=checked_boundaries(cu_seqlens, q.shape[1]),
    )
    return (output, torch.cat((keys[:, ::group].mT, values[:, ::group]), 3)) if output_final_state else output


def averaged(
    kernel: Callable[..., Any],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    s: Tensor,
    softmax_scale: float | None,
    initial_state: Tensor | None,
    output_final_state: bool,
    cu_seqlens: Tensor | None,
) -> Any:
    """ABC as gated slots, whose gates come from the running total of the weights."""
    slots = totals = None
    if initial_state is not None:
        slots, totals = initial_state[..., :-1], float_state(initial_state[:, None, ..., -1])
    shares, g, totals = fused_additive_gate(
        s, totals, checked_boundaries(cu_seqlens, q.shape[1]), output_dtype=k.dtype, gate_dtype=torch.float32
    )
    result = gated(kernel, q, k, v, shares, g, softmax_scale, slots, output_final_state, cu_seqlens)
    return (result[0], torch.cat((result[1], totals[:, 0, ..., None]), 3)) if output_final_state else result


def _chunked(q: Tensor) -> Any:
    """One token has no chunk to work on, so FLA's own layers give it to the fused kernel."""
    return fused_recurrent_gsa if q.shape[1] == 1 else chunk_gsa


@prepared
def gsa(q: Tensor, *others: Any) -> Any:
    return gated(_chunked(q), q, *others)


@prepared
def abc(q: Tensor, k: Tensor, v: Tensor, s: Tensor, softmax_scale: float | None, *stateful: Any) -> Any:
    if q.shape[1] > 1 and softmax_scale is None and all(each is None or each is False for each in stateful):
        return chunk_abc(q, k, v, s)[0]
    # `chunk_abc` takes no scale or boundaries, and its state lacks the totals that a later call would need.
    return averaged(_chunked(q), q, k, v, s, softmax_scale, *stateful)
