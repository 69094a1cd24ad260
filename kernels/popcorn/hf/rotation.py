"""An attention's `apply_rotary_pos_emb`, which may do the work of its q and k norms as well."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from popcorn import ArgumentError
from popcorn.hf.norms import norm_settings
from popcorn.hf.stand_in import may_stand_in, stand_in
from popcorn.hf.swap import Forward, all_modules_have_hooks
from popcorn.kernels import norm_rope, rope, rotary_embedding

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


def _twice(table: Tensor) -> Tensor:
    return torch.cat((table, table), -1)


def _first_half(table: Tensor) -> Tensor:
    return table[..., : table.shape[-1] // 2]


def _turned(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """`x` has its heads after its tokens, and the tables hold each angle once."""
    rows = x if len(cos) == 1 else x.flatten(0, 1)[None]
    turned: Tensor = rotary_embedding(rows, cos.flatten(0, 1), sin.flatten(0, 1), interleaved)
    return turned.reshape(x.shape)


def _neighbours(angles: Callable[[Tensor], Tensor], q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Any:
    return tuple(_turned(x.transpose(1, 2), angles(cos), angles(sin), True).transpose(1, 2) for x in (q, k))


def _sorted_first(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Any:
    q, k = (torch.cat((x[..., 0::2], x[..., 1::2]), -1) for x in (q, k))
    return rope(q, k, cos, sin)


def _one_tensor(x: Tensor, cos: Tensor, sin: Tensor, *, unsqueeze_dim: int) -> Tensor:
    if unsqueeze_dim != 2:
        raise ArgumentError(f"expected heads on axis 2, got {unsqueeze_dim}")
    return _turned(x, _first_half(cos), _first_half(sin), False)


class Style(NamedTuple):
    """`table` lays angles out as the model does. If `alone`, a call rotates one tensor."""

    function: Callable[..., Any]
    table: Callable[[Tensor], Tensor] = _twice
    reads_both_halves: bool = False
    alone: bool = False


# Pickles hold these names.
STYLES = {
    "halves": Style(rotate, reads_both_halves=True),
    "halves, with each angle once": Style(lambda q, k, cos, sin: rotate(q, k, _twice(cos), _twice(sin)), lambda t: t),
    "neighbours": Style(functools.partial(_neighbours, _first_half)),
    "neighbours, with each angle beside itself": Style(
        functools.partial(_neighbours, lambda table: table[..., ::2]), lambda table: table.repeat_interleave(2, -1)
    ),
    "neighbours, sorted into halves": Style(_sorted_first, reads_both_halves=True),
    "one tensor": Style(_one_tensor, reads_both_halves=True, alone=True),
}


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
