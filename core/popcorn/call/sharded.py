"""Runs a reference on DTensors, where torch's own RMS norm cannot take rows that are spread over ranks."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from popcorn.declare.spec import Arguments, OpSpec


class _WholeRows(TorchFunctionMode):
    """`F.rms_norm` adds `eps` in place to a row's mean square, which raises if each rank holds only a part of that."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (F.rms_norm, torch.rms_norm) and hasattr(args[0], "placements"):
            from torch.distributed.tensor import Replicate

            x, shape, *rest = args
            leading = range(x.dim() - len(shape))
            whole = [each if any(each.is_shard(axis) for axis in leading) else Replicate() for each in x.placements]
            args = (x.redistribute(placements=whole), shape, *rest)
        return function(*args, **(kwargs or {}))


def call(spec: OpSpec, run: Callable[..., Any], arguments: Arguments) -> Any:
    """`spec.call`, for arguments that may be DTensors."""
    if not any(hasattr(arguments[param.name], "placements") for param in spec.tensors):
        return spec.call(run, arguments)
    with _WholeRows():
        return spec.call(run, arguments)
