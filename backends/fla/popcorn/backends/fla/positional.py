"""FLA's rotary embedding."""

from typing import Any

from torch import Tensor

from fla.modules import rotary
from popcorn.kernels._adapting import first_order, library_call


@library_call
def rotary_embedding(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Any:
    return first_order(rotary.rotary_embedding(x, cos, sin, interleaved))
