"""Liger's fused mixture of experts, without its search for tiles, which takes minutes."""

import copy
import importlib.util
from typing import Any

import triton
from torch import Tensor
from triton.runtime import Autotuner

from popcorn.kernels._adapting import first_order, library_call
from popcorn.kernels._precision import common_dtype

# By the sizes that a kernel's search would set. These are Liger's own under LIGER_FUSED_MOE_AUTOTUNE=0.
_CONFIGS = (
    triton.Config({"BLOCK_N": 128, "BLOCK_K": 64}, num_warps=8, num_stages=2),
    triton.Config({"BLOCK_M": 64, "BLOCK_N": 128, "BLOCK_K": 32}, num_warps=8, num_stages=2),
    triton.Config({"BLOCK_H": 128, "BLOCK_K": 4}, num_warps=4, num_stages=4),
)


def _without_search(name: str) -> Any:
    """A second instance of the module, so that Liger's own stays as other callers expect it."""
    spec = importlib.util.find_spec(name)
    if spec is None or spec.loader is None:
        raise ModuleNotFoundError(name)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    for attribute, kernel in list(vars(module).items()):
        if isinstance(kernel, Autotuner):
            setattr(module, attribute, pinned := copy.copy(kernel))
            pinned.configs = [each for each in _CONFIGS if each.kwargs.keys() == kernel.configs[0].kwargs.keys()]
    return module


_FUNCTION = _without_search("liger_kernel.ops.fused_moe").LigerFusedMoEFunction


@library_call
def experts(
    x: Tensor, choices: Tensor, shares: Tensor, gate_up_weight: Tensor, down_weight: Tensor, *unused: Any
) -> Any:
    dtype, choices = common_dtype(x, gate_up_weight, down_weight), choices.reshape(-1, choices.shape[-1])
    # Liger would write out of bounds for a choice that names no expert.
    named = choices.clamp(0, len(down_weight) - 1)
    shares = shares.reshape(choices.shape).masked_fill(named != choices, 0)
    operands = (tensor.to(dtype) for tensor in (x.reshape(-1, x.shape[-1]), gate_up_weight, down_weight))
    return first_order(_FUNCTION.apply(*operands, named.int(), shares)).view(x.shape)
