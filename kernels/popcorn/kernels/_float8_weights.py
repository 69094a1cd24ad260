"""Keeps a weight's float8 copy until the weight changes.

No one sign shows every change. torch's count of writes misses `.data` and fused optimisers. A copy-on-write mark on
the memory shows `.data`, but not a GPU's kernels for lists of tensors. A hook shows any optimiser's step. What is left,
such as the replay of a captured step, changes whole rows, so the kernel also compares the start of each row.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from popcorn.kernels._float8 import Rows
from popcorn.torch_private import is_unwritten, running_node, watch_for_writes, write_count


class Copy(NamedTuple):
    """`starts` has the first values of each row, as they were."""

    rows: Rows
    starts: Tensor


# By the weight's memory, which its aliases share and `weight.data = other` replaces. With the weight's state then.
_KEPT: weakref.WeakKeyDictionary[torch.UntypedStorage, tuple[Copy, Any] | None] = weakref.WeakKeyDictionary()


def keep(weight: Tensor) -> None:
    """Lets its copy stay between calls. Not for a part of a larger buffer, or for memory that NumPy shares."""
    memory = weight.untyped_storage()
    if memory not in _KEPT and memory.nbytes() == weight.nbytes and memory.resizable() and not weight.is_inference():
        _watch_optimisers()
        _KEPT[memory] = None


def release(weight: Tensor) -> None:
    _KEPT.pop(weight.untyped_storage(), None)


@functools.cache
def _watch_optimisers() -> None:
    def after_step(optimiser: torch.optim.Optimizer, *call: Any) -> None:
        for weight in (each for group in optimiser.param_groups for each in group["params"] if _KEPT):
            if type(weight) is torch.nn.Parameter and not weight.is_sparse and weight.untyped_storage() in _KEPT:
                _KEPT[weight.untyped_storage()] = None

    register_optimizer_step_post_hook(torch.compiler.disable(after_step))


def kept(weight: Tensor, bring_up_to_date: Callable[[Tensor, Copy | None], Copy]) -> Rows | None:
    """None unless it is to be kept. The function makes a new copy, or mends the rows that start otherwise."""
    memory = weight.untyped_storage()
    # A graph must read the weight itself at each replay.
    if memory not in _KEPT or (weight.is_cuda and torch.cuda.is_current_stream_capturing()):
        return None
    state = weight.dtype, weight.shape, weight.stride(), write_count(weight)
    earlier, _KEPT[memory] = _KEPT[memory], None
    copy = earlier[0] if earlier and earlier[1] == state and is_unwritten(weight) else None
    del earlier
    # A backward follows a forward that has looked.
    if copy is None or running_node() is None:
        copy = bring_up_to_date(weight, copy)
    if watch_for_writes(weight):
        _KEPT[memory] = copy, state
    return copy.rows
