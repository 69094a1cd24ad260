"""The sizes of a rotary embedding over queries and keys."""

from popcorn.declare.spec import Dims
from popcorn.kernels.attention._declaring import heads


def head_checks(aligned: int, odd: int | None) -> dict[str, Dims | None]:
    """From the two values of head_dim to check at."""
    return {
        "aligned": heads(6, 2, aligned),
        "odd": None if odd is None else heads(3, 1, odd),
        "long": heads(3, 3, aligned),
        "broad": heads(72, 9, aligned),
        "many": {**heads(2, 1, aligned), "batch": 2**16 + 1, "seq": 2},
        **dict.fromkeys(("wide", "wide-odd", "widest")),
    }
