"""A float8 copy that travels with its tensor, from the kernel that wrote both to the layer that would have made it."""

from typing import NamedTuple

import torch
from torch import Tensor

from popcorn.kernels._float8 import E4M3, E5M2, Format, Rows, as_operand
from popcorn.torch_private import write_count

_ATTACHED = "_popcorn_float8"


class _Copy(NamedTuple):
    rows: Rows
    writes: int


def attach(tensor: Tensor, rows: Rows) -> None:
    if not tensor.is_inference():
        vars(tensor)[_ATTACHED] = _Copy(rows, write_count(tensor))


def attached(tensor: Tensor, format: Format) -> Rows | None:
    copy: _Copy | None = vars(tensor).get(_ATTACHED)
    return copy.rows if copy and copy.writes == write_count(tensor) and copy.rows.values.dtype is format.dtype else None


def wrong_copy(tensor: Tensor) -> str | None:
    """For the judge. A copy is of rounded values, so nothing excuses a difference in one bit."""
    for format in (E4M3, E5M2):
        if rows := attached(tensor, format):
            true = as_operand(tensor.detach(), format)
            pairs = (rows.scales, true.scales), (rows.restored(), true.restored())
            if not all(a.shape == b.shape and torch.allclose(a, b, 0, 0, equal_nan=True) for a, b in pairs):
                return "carries a float8 copy that is not its own"
    return None
