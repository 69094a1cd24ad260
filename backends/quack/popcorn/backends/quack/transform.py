"""QuACK's Hadamard transform."""

from typing import Any

from torch import Tensor

from popcorn.backends.quack.gradients import guarded
from popcorn.kernels._adapting import dense, library_call
from quack.transform import hadamard


@library_call
def hadamard_transform(x: Tensor, scale: float) -> Any:
    return guarded(hadamard.hadamard_transform(dense(x).view(-1, x.shape[-1]), float(scale))).view(x.shape)
