"""FLA's layers that fit a model to the sequence as they read it. It keeps the parts of their states apart."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fla.ops.mesa_net import chunk_mesa_net, mesa_net_decoding_one_step
from fla.ops.titans import chunk_titans_linear
from fla.ops.ttt import chunk_ttt_linear
from popcorn.backends.fla.prepared import prepared
from popcorn.backends.fla.recurrent_call import checked_boundaries, float_state


def _parts(state: Tensor | None, first: int, axis: int) -> tuple[Tensor | None, ...]:
    return (None, None) if state is None else tuple(map(float_state, state.tensor_split([first], axis)))


@prepared
def mesa_net(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    lamb: Tensor,
    initial_state: Tensor | None,
    output_final_state: bool,
    cu_seqlens: Tensor | None,
) -> Any:
    output, *state = chunk_mesa_net(
        *(q, k, v, g, beta.float(), lamb.float()),
        *_parts(initial_state, k.shape[3], 3),
        output_final_state=output_final_state,
        cu_seqlens=checked_boundaries(cu_seqlens, q.shape[1]),
    )
    return (output, torch.cat(state, 3)) if output_final_state else output


@prepared
def mesa_net_decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    lamb: Tensor,
    beta: Tensor,
    prev_h_kk: Tensor,
    prev_h_kv: Tensor,
    max_cg_iterations: int,
) -> Any:
    return mesa_net_decoding_one_step(q, k, v, g, lamb, beta, prev_h_kk.float(), prev_h_kv.float(), max_cg_iterations)


@prepared
def ttt(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    w: Tensor,
    b: Tensor,
    eta: Tensor,
    eps: float,
    mini_batch_size: int,
    initial_state: Tensor | None,
    output_final_state: bool,
    cu_seqlens: Tensor | None,
) -> Any:
    weights, bias = _parts(initial_state, k.shape[3], 2)
    output, *state = chunk_ttt_linear(
        # Its matrix products need the rates in the keys' dtype.
        *(q, k, v, w, b, eta.to(k.dtype)[..., None]),
        eps=float(eps),
        chunk_size=mini_batch_size,
        initial_state=weights,
        initial_state_bias=bias,
        output_final_state=output_final_state,
        cu_seqlens=checked_boundaries(cu_seqlens, q.shape[1]),
    )
    return (output, torch.cat(state, 2)) if output_final_state else output


@prepared
def titans_linear(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    w: Tensor,
    b: Tensor,
    theta: Tensor,
    alpha: Tensor,
    eta: Tensor,
    eps: float,
    chunk_size: int,
    initial_state: Tensor | None,
    output_final_state: bool,
) -> Any:
    """FLA's is plain torch, in float32, with the heads first, on whole chunks, and takes its gates' logarithms."""
    length = q.shape[1]

    def padded(x: Tensor, value: float = 0.0) -> Tensor:
        return F.pad(x.float().transpose(1, 2), (0, 0, 0, -length % chunk_size), value=value)

    # With no key, no forgetting and next to no momentum, the added tokens leave the memory as it is.
    gates = padded(theta[..., None], 1.0), padded(alpha[..., None]), padded(eta[..., None], 1e-30)
    output, state = chunk_titans_linear(
        *map(padded, (q, k, v)), w, b, *gates, eps, chunk_size, float_state(initial_state), output_final_state
    )
    return output[:, :, :length].transpose(1, 2).to(v.dtype), state
