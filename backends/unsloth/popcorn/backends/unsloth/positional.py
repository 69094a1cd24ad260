"""Unsloth's rotary embedding."""

from typing import Any

import torch
from torch import Tensor

from popcorn.kernels._adapting import first_order, library_call, private_copy
from unsloth.kernels.rope_embedding import fast_rope_embedding


@library_call
def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Any:
    batch, _, seq, head_dim = q.shape
    # Unsloth takes one table, so sequences that each have their own go in as one long sequence.
    positions = len(cos) * seq

    def copied(x: Tensor) -> Tensor:
        """Unsloth rotates in place whatever is token-major, so this is the one copy that is made."""
        return private_copy(x.transpose(1, 2)).view(batch // len(cos), positions, x.shape[1], head_dim).transpose(1, 2)

    def restored(x: Tensor) -> Tensor:
        return first_order(x).transpose(1, 2).view(batch, seq, x.shape[1], head_dim).transpose(1, 2)

    # It computes in the tables' dtype.
    dtype = torch.promote_types(torch.promote_types(q.dtype, k.dtype), cos.dtype)
    tables = (table.to(dtype).contiguous().view(positions, head_dim) for table in (cos, sin))
    return tuple(map(restored, fast_rope_embedding(copied(q), copied(k), *tables)))
