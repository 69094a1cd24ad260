"""Float8 copies that outlive the call that made them: a norm's for the next layer, a weight's until it changes."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from popcorn.kernels._float8 import E4M3, E5M2, Format, Rows, as_operand
from popcorn.torch_private import is_unwritten, watch_for_writes, write_count

_ATTACHED = "_popcorn_float8"


class _Copy(NamedTuple):
    """`of` describes the tensor at the time."""

    rows: Rows
    of: Any


def attach(tensor: Tensor, rows: Rows) -> None:
    if not tensor.is_inference():
        vars(tensor)[_ATTACHED] = _Copy(rows, write_count(tensor))


def attached(tensor: Tensor, format: Format) -> Rows | None:
    copy: _Copy | None = vars(tensor).get(_ATTACHED)
    return copy.rows if copy and copy.of == write_count(tensor) and copy.rows.values.dtype is format.dtype else None


def wrong_copy(tensor: Tensor) -> str | None:
    """For the judge. A copy is of rounded values, so nothing excuses a difference in one bit."""
    for format in (E4M3, E5M2):
        if rows := attached(tensor, format):
            true = as_operand(tensor.detach(), format)
            pairs = (rows.scales, true.scales), (rows.restored(), true.restored())
            if not all(a.shape == b.shape and torch.allclose(a, b, 0, 0, equal_nan=True) for a, b in pairs):
                return "carries a float8 copy that is not its own"
    return None


# By the weight's memory, which its aliases share and `weight.data = other` replaces.
_KEPT: weakref.WeakKeyDictionary[torch.UntypedStorage, _Copy | None] = weakref.WeakKeyDictionary()


def keep(weight: Tensor) -> None:
    """Lets its copy stay between calls. Not for a part of a larger buffer, or for memory that NumPy shares."""
    memory = weight.untyped_storage()
    if memory not in _KEPT and memory.nbytes() == weight.nbytes and memory.resizable():
        _KEPT[memory] = None


def release(weight: Tensor) -> None:
    _KEPT.pop(weight.untyped_storage(), None)


def kept_or(quantise: Callable[[Tensor], Rows], weight: Tensor) -> Rows:
    """A graph that is being captured must read the weight itself at each replay."""
    memory = weight.untyped_storage()
    if memory not in _KEPT or (weight.is_cuda and torch.cuda.is_current_stream_capturing()):
        return quantise(weight)
    view = weight.dtype, weight.shape, weight.stride(), weight.storage_offset()
    if (copy := _KEPT[memory]) and copy.of == view and is_unwritten(weight):
        return copy.rows
    # Frees the old copy first.
    copy = _KEPT[memory] = None
    rows = quantise(weight)
    if watch_for_writes(weight):
        _KEPT[memory] = _Copy(rows, view)
    return rows
