"""The chunked gated delta rule."""

import functools
from typing import Any

import torch
from torch import Tensor

from flash_qla import chunk_gated_delta_rule
from popcorn.backends.flash_qla import WIDTH
from popcorn.kernels._adapting import dense, first_order, library_call
from popcorn.kernels.linear_attention._scan import spans_between
from popcorn.kernels.linear_attention._stateful import scale_for


def _padded(tensor: Tensor, axes: int = 1) -> Tensor:
    """Zeros at the end of its last axes change no norm and no product."""
    lacking = [each for size in reversed(tensor.shape[-axes:]) for each in (0, WIDTH - size)]
    return dense(torch.nn.functional.pad(tensor, lacking) if any(lacking) else tensor)


@functools.lru_cache(16)
def _on_device(numbers: tuple[int, ...], device: torch.device) -> Tensor:
    """The library keeps its tables by the boundaries' identity, and would miss an edit in place of the caller's."""
    with torch.inference_mode(False):
        return torch.tensor(numbers, device=device)


def _without_empty(cu_seqlens: Tensor, total: int) -> tuple[Tensor, Tensor | None]:
    """The boundaries of the sequences that have tokens, and which those are, unless all do.

    The library numbers sequences by counting first chunks, so it would misplace all those after an empty one.
    """
    spans = spans_between(cu_seqlens.tolist(), total)
    filled = {place: end for place, (start, end) in enumerate(spans) if start < end}
    kept = None if len(filled) == len(spans) else _on_device(tuple(filled), cu_seqlens.device)
    return _on_device((0, *filled.values()), cu_seqlens.device), kept


@library_call
def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    softmax_scale: float | None,
    initial_state: Tensor | None,
    output_final_state: bool,
    cu_seqlens: Tensor | None,
    normalize_qk: bool,
) -> Any:
    key_dim, value_dim, scale = k.shape[3], v.shape[3], float(scale_for(softmax_scale, q))
    edges, kept = (None, None) if cu_seqlens is None else _without_empty(cu_seqlens, q.shape[1])
    initial = None if initial_state is None else initial_state.float()
    output, state = chunk_gated_delta_rule(
        *map(_padded, (q, k, v)),
        dense(g.float()),
        dense(beta.float()),
        # It takes 0 for its default.
        scale=scale or 1.0,
        initial_state=None if initial is None else _padded(initial if kept is None else initial[kept], 2),
        output_final_state=bool(output_final_state),
        use_qk_l2norm_in_kernel=bool(normalize_qk),
        cu_seqlens=edges,
        # Otherwise it cuts long sequences and drops history that has decayed, which no short check would see.
        auto_cp=False,
    )
    output = first_order(output)[..., :value_dim].contiguous()
    output = output if scale else output * 0
    if not output_final_state:
        return output
    state = state[..., :key_dim, :value_dim].contiguous()
    if kept is not None and cu_seqlens is not None:
        untouched = state.new_zeros(len(cu_seqlens) - 1, *state.shape[1:]) if initial is None else initial
        state = untouched.index_copy(0, kept, state)
    return output, state
