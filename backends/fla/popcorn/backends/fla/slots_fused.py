"""FLA's attention over slots, token by token."""

from typing import Any

from fla.ops.gsa import fused_recurrent_gsa
from popcorn.backends.fla.prepared import prepared
from popcorn.backends.fla.slots import averaged, gated


@prepared
def gsa(*arguments: Any) -> Any:
    return gated(fused_recurrent_gsa, *arguments)


@prepared
def abc(*arguments: Any) -> Any:
    return averaged(fused_recurrent_gsa, *arguments)
