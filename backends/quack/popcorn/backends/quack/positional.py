"""QuACK's rotary embedding."""

from typing import Any

from torch import Tensor

from popcorn.backends.quack.gradients import guarded
from popcorn.kernels._adapting import dense, library_call
from quack.rotary import apply_rotary_emb


@library_call
def rotary_embedding(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Any:
    if cos.dtype != sin.dtype:
        cos, sin = cos.float(), sin.float()
    return guarded(apply_rotary_emb(dense(x), dense(cos), dense(sin), interleaved=bool(interleaved)))
