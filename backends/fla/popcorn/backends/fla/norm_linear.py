"""FLA's norms that end in a linear layer.

The quantised ones get their weight in float32. FLA rounds it in its own dtype, and in bfloat16 that would put some
weights on the wrong side of the threshold.
"""

from typing import Any

from torch import Tensor

from fla.modules import fused_bitlinear
from fla.modules.norm import fused_norm_gate, layernorm
from popcorn.kernels._adapting import first_order, library_call


@library_call
def layer_norm_linear(
    x: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor | None,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    eps: float,
) -> Any:
    parameters = norm_weight, norm_bias, linear_weight, linear_bias
    return first_order(layernorm.layer_norm_linear(x, *parameters, eps=float(eps)))


@library_call
def rms_norm_linear(
    x: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor | None,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    eps: float,
) -> Any:
    parameters = norm_weight, norm_bias, linear_weight, linear_bias
    return first_order(layernorm.rms_norm_linear(x, *parameters, eps=float(eps)))


@library_call
def group_norm_linear(
    x: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor | None,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    num_groups: int,
    eps: float,
) -> Any:
    parameters = norm_weight, norm_bias, linear_weight, linear_bias
    return first_order(layernorm.group_norm_linear(x, *parameters, eps=float(eps), num_groups=num_groups))


@library_call
def layer_norm_swish_linear(
    x: Tensor,
    g: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor | None,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    eps: float,
) -> Any:
    parameters = norm_weight, norm_bias, linear_weight, linear_bias
    return first_order(fused_norm_gate.layer_norm_swish_gate_linear(x, g, *parameters, eps=float(eps)))


@library_call
def rms_norm_swish_linear(
    x: Tensor,
    g: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor | None,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    eps: float,
) -> Any:
    parameters = norm_weight, norm_bias, linear_weight, linear_bias
    return first_order(fused_norm_gate.rms_norm_swish_gate_linear(x, g, *parameters, eps=float(eps)))


@library_call
def layer_norm_linear_quant(
    x: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor | None,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    eps: float,
) -> Any:
    parameters = norm_weight, norm_bias, linear_weight.float(), linear_bias
    return first_order(fused_bitlinear.layer_norm_linear_quant(x, *parameters, eps=float(eps)))


@library_call
def rms_norm_linear_quant(
    x: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor | None,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    eps: float,
) -> Any:
    parameters = norm_weight, norm_bias, linear_weight.float(), linear_bias
    return first_order(fused_bitlinear.rms_norm_linear_quant(x, *parameters, eps=float(eps)))


@library_call
def bit_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, norm_weight: Tensor | None, norm_bias: Tensor | None
) -> Any:
    return first_order(fused_bitlinear.bit_linear(x, weight.float(), bias, norm_weight, norm_bias))
