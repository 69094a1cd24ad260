"""FLA's causal softmax attention, and its variants."""

import torch
from torch import Tensor

from fla.ops.attn.parallel import parallel_attn
from fla.ops.deltaformer.parallel import BLOCK_SIZE_C, ParallelDeltaformerFunction
from fla.ops.path_attn import parallel_path_attn
from fla.ops.wall_attn import parallel_wall_attn
from popcorn.kernels._adapting import dense, first_order, needs_grad
from popcorn.kernels.attention._attend import attend, essential, last_rows
from popcorn.kernels.attention._fusing import attention_call, operands, padded_queries
from popcorn.kernels.linear_attention._scan import no_autocast


def _float(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.float()


@attention_call
def attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool,
    softmax_scale: float | None,
    window_size: int | None,
    softcap: None,
    sinks: None,
    dropout_p: float,
) -> Tensor:
    call = essential(*operands(q, k, v), causal, window_size)

    def kernel(queries: Tensor) -> Tensor:
        return first_order(parallel_attn(queries, call.k, call.v, scale=softmax_scale, window_size=call.window))

    return last_rows(padded_queries(kernel, call), q.shape[1])


@attention_call
def attn_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Tensor,
    causal: bool,
    softmax_scale: float | None,
    window_size: int | None,
    softcap: None,
    sinks: None,
    dropout_p: float,
) -> Tensor:
    # FLA waits for the device to count its blocks, but remembers the count until this tensor is changed.
    packed = (tensor[None] for tensor in operands(q, k, v))
    output = parallel_attn(*packed, scale=softmax_scale, window_size=window_size, cu_seqlens=dense(cu_seqlens))
    return first_order(output).squeeze(0)


@attention_call
def forgetting_attn(q: Tensor, k: Tensor, v: Tensor, g: Tensor, softmax_scale: float | None) -> Tensor:
    # This is `parallel_forgetting_attn`, but the backward reads an unrounded output, which the gate's gradient needs.
    kept = torch.float32 if needs_grad(g) else None
    return first_order(parallel_attn(q, k, v, g, scale=softmax_scale, output_dtype=kept)).to(q.dtype)


@attention_call
def wall_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    g_scalar: Tensor | None,
    sink_bias: Tensor | None,
    softmax_scale: float | None,
    window_size: int | None,
) -> Tensor:
    # The sink is rescaled in its own dtype.
    extras = {"g_scalar": g_scalar, "sink_bias": _float(sink_bias)}
    return first_order(parallel_wall_attn(q, k, v, g, **extras, scale=softmax_scale, window_size=window_size))


@attention_call
def path_attn(
    q: Tensor, k: Tensor, v: Tensor, w: Tensor, beta: Tensor, g: Tensor | None, softmax_scale: float | None
) -> Tensor:
    output, _ = parallel_path_attn(q, k, v, w.float(), beta.float(), _float(g), scale=softmax_scale)
    return first_order(output).to(q.dtype)


@attention_call
def deltaformer(q: Tensor, k: Tensor, v: Tensor, beta: Tensor | None) -> Tensor:
    # `deltaformer_attn` is this kernel and then FlashAttention-2's package, for which torch's attention stands in.
    with no_autocast(q):
        u = first_order(ParallelDeltaformerFunction.apply(q, k, v, beta, BLOCK_SIZE_C, None))
        return first_order(attend(q, k, u, True, None, None, None))
