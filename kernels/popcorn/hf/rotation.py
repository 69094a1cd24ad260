"""An attention's `apply_rotary_pos_emb`, which may do the work of its q and k norms as well."""

import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor

from popcorn.hf.norms import norm_settings
from popcorn.hf.rebind import rebinding_obstacle
from popcorn.hf.stand_in import may_stand_in, stand_in
from popcorn.hf.swap import Forward, all_modules_have_hooks
from popcorn.kernels import norm_rope, rope

ROTATION = "apply_rotary_pos_emb"
HEAD_NORMS = ("q_norm", "k_norm")
_TABLES = "position_embeddings"


class _AfterNorms(NamedTuple):
    """Takes the place of `cos`, and so carries the norms that were passed over to the rotation."""

    cos: Tensor
    q_norm: Any
    k_norm: Any
    eps: float
    offset: float

    def rotate(self, q: Tensor, k: Tensor, sin: Tensor) -> Any:
        def in_turn(*_: Any) -> Any:
            heads = self.q_norm(q.transpose(1, 2)), self.k_norm(k.transpose(1, 2))
            return rotate(heads[0].transpose(1, 2), heads[1].transpose(1, 2), self.cos, sin)

        weights, cos = (self.q_norm.weight, self.k_norm.weight), self.cos
        # With mixed dtypes, each family promotes in its own way.
        if cos.shape[-1] != q.shape[-1] or not q.dtype is k.dtype is cos.dtype is weights[0].dtype is weights[1].dtype:
            return in_turn()
        return norm_rope.lean(q, k, *weights, cos, sin, self.eps, self.offset, otherwise=in_turn)


def rotate(q: Tensor, k: Tensor, cos: Any, sin: Tensor) -> Any:
    if type(cos) is _AfterNorms:
        return cos.rotate(q, k, sin)
    width = cos.shape[-1]
    if width == q.shape[-1]:
        return rope(q, k, cos, sin)
    new_q, new_k = rope(q[..., :width], k[..., :width], cos, sin)
    return torch.cat((new_q, q[..., width:]), -1), torch.cat((new_k, k[..., width:]), -1)


def rotation_obstacle(stock: Any) -> str | None:
    function = inspect.unwrap(stock.forward)
    if reason := rebinding_obstacle(stock.forward, ROTATION):
        return reason
    generator = torch.Generator().manual_seed(0)
    q, k, angles = (torch.randn(2, 3, 5, 8, generator=generator, device="cpu") for _ in range(3))
    doubled = angles[:, 0, :, :4].repeat(1, 1, 2)
    arguments = (q, k, doubled.cos(), doubled.sin())
    try:
        pairs = zip(function.__globals__[ROTATION](*arguments), rope.reference(*arguments), strict=True)
        same = all(torch.allclose(theirs, ours, atol=1e-5) for theirs, ours in pairs)
    except Exception:
        same = False
    return None if same else f"something else has replaced {ROTATION}"


def _as_it_is(x: Tensor) -> Tensor:
    return x


def with_head_norms(inner: Forward) -> Forward:
    """`inner` must call `rotate`, on what its norms return."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        # Inductor fuses the norms by itself.
        if not torch.compiler.is_compiling() and _TABLES in kwargs and not all_modules_have_hooks():
            q_norm, k_norm = self.q_norm, self.k_norm
            settings = norm_settings(q_norm)
            if settings and settings == norm_settings(k_norm) and may_stand_in(self, ALL_ATTENTION_FUNCTIONS):
                cos, sin = kwargs[_TABLES]
                kwargs[_TABLES] = _AfterNorms(cos, q_norm, k_norm, *settings), sin
                self = stand_in(self, dict.fromkeys(HEAD_NORMS, _as_it_is))
        return inner(self, *args, **kwargs)

    return forward
