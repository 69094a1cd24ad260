"""Small copies between the host and the GPU, which wait no longer than they must."""

import torch
from torch import Tensor

from popcorn.torch_private import jit_tracing, transformed


def is_readable(tensor: object) -> bool:
    """Whether the host may decide by its values: nothing is recording this call to replay it on others."""
    if type(tensor) is not Tensor or transformed() or jit_tracing():
        return False
    return not torch.cuda.is_current_stream_capturing() if tensor.is_cuda else tensor.is_cpu


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


class Readback:
    """A copy to the host that starts now. Reading it waits for that copy, and not for the work queued after it."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy = tensor.to("cpu", non_blocking=True)
        self._done = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    def read(self) -> Tensor:
        if self._done is not None:
            self._done.synchronize()
            self._done = None
        return self._copy
