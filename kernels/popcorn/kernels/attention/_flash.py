"""The FlashAttention in torch's CUDA builds, for calls that `scaled_dot_product_attention` would need a mask for."""

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_flash_attention

from popcorn.kernels.attention._attend import aligned, with_dense_gradient
from popcorn.torch_private import transformed


def flash_takes(q: Tensor, k: Tensor, v: Tensor, dropout_p: float) -> bool:
    """The tensors are [batch, seq, heads, width]. It says no where `sdpa_kernel` has switched the kernel off."""
    if not q.is_cuda or torch.compiler.is_compiling() or type(q) is not Tensor or transformed():
        return False
    # With more queries than keys, the kernel drops a window as long as the keys, which still hides some.
    if q.shape[3] % 8 or not q.numel() or k.shape[1] < max(2, q.shape[1]):
        return False
    heads_first = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    return can_use_flash_attention(SDPAParams(*heads_first, None, dropout_p, False, True))


def flash(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool,
    scale: float | None,
    window: int | None,
    dropout_p: float,
    edges: Tensor | None = None,
    longest: int = 0,
) -> Tensor:
    """With `edges` the tensors are packed, and no sequence is over `longest`."""
    # At a longest of 1 the kernel would take every sequence for one token.
    lengths = (q.shape[1], k.shape[1]) if edges is None else (max(2, longest),) * 2
    left = None if window is None else window - 1
    right = 0 if causal and window is not None else left
    output = torch.ops.aten._flash_attention_forward.default(
        aligned(q), aligned(k), aligned(v), edges, edges, *lengths, dropout_p, bool(causal), False,
        scale=scale, window_size_left=left, window_size_right=right,
    )[0]  # fmt: skip
    return with_dense_gradient(output)
