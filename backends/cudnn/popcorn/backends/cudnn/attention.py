"""Calls torch's cuDNN operator itself. `sdpa_kernel` would switch kernels off for every thread of the process."""

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_cudnn_attention

from popcorn import DispatchError
from popcorn.kernels._adapting import needs_grad
from popcorn.kernels.attention._attend import essential, last_rows
from popcorn.kernels.attention._fusing import attention_call, operands, output_of, padded_queries

cudnn_attention = torch.ops.aten._scaled_dot_product_cudnn_attention.default


def _run(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float | None) -> Tensor:
    q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    # The operator checks little, and what it can take depends on the GPU and on cuDNN's version.
    if not can_use_cudnn_attention(SDPAParams(q, k, v, None, 0.0, causal, q.shape[1] != k.shape[1])):
        raise DispatchError(
            "torch refuses cuDNN attention for this call, or has it switched off: "
            "torch.backends.cuda.can_use_cudnn_attention(..., debug=True) says why"
        )
    result = cudnn_attention(q, k, v, None, compute_log_sumexp=needs_grad(q, k, v), is_causal=causal, scale=scale)
    # torch keeps one backward plan for these inputs, with the first incoming gradient's strides. So it must come as it
    # does in the reference and in a model: dense, with the heads inside the tokens.
    return output_of(result[0].transpose(1, 2))


@attention_call
def attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool,
    softmax_scale: float | None,
    window_size: None,
    softcap: None,
    sinks: None,
    dropout_p: float,
) -> Tensor:
    call = essential(*operands(q, k, v), causal, window_size)

    def kernel(queries: Tensor) -> Tensor:
        return _run(queries, call.k, call.v, call.causal, softmax_scale)

    output = padded_queries(kernel, call) if call.causal else kernel(call.q)
    return last_rows(output, q.shape[1]).contiguous()
