"""What an adapter needs that mixes FLA's kernels with torch's own operations."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from popcorn import KERNELS
from popcorn.kernels._adapting import dense, first_order, library_call


def prepared(adapter: Callable[..., Any]) -> Callable[..., Any]:
    """A `library_call` on dense tensors, without autocast, whose results refuse a second-order gradient."""

    @functools.wraps(adapter)
    def call(*arguments: Any) -> Any:
        if any(isinstance(each, Tensor) and each.numel() == 0 for each in arguments):
            return KERNELS[adapter.__name__].reference(*arguments)
        if torch.is_autocast_enabled(device := arguments[0].device.type):
            with torch.autocast(device, enabled=False):
                return call(*arguments)
        result = adapter(*(dense(each) if isinstance(each, Tensor) else each for each in arguments))
        for output in result if isinstance(result, tuple) else (result,):
            if output is not None:
                first_order(output)
        return result

    return library_call(call)


def real(number: float | None) -> float | None:
    """Triton would compile again for an integer."""
    return None if number is None else float(number)
