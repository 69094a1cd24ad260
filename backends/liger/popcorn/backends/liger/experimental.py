"""The kernels that Liger marks as experimental."""

from typing import Any

from liger_kernel.ops.experimental.embedding import LigerEmbeddingFunction
from liger_kernel.ops.experimental.mm_int8int2 import matmul, pack_weights
from torch import Tensor

from popcorn import KERNELS
from popcorn.kernels._adapting import first_order, library_call, private_copy


@library_call
def embedding(weight: Tensor, indices: Tensor) -> Any:
    if indices.numel() == 0:
        return KERNELS["embedding"].reference(weight, indices)
    # Liger computes offsets into the table in the indices' dtype.
    return first_order(LigerEmbeddingFunction.apply(weight, indices.long()))


@library_call
def int8_int2_matmul(a: Tensor, b: Tensor) -> Any:
    # Packing adds 1 to its argument in place.
    return matmul(a.contiguous(), pack_weights(private_copy(b)))
