"""An attention's own forward, with another `apply_rotary_pos_emb`, and another kernel when it is given no mask."""

import functools
import inspect
import types
from typing import Any

import torch
from torch import Tensor

from popcorn.hf.attending import STEADY, attend
from popcorn.hf.documents import DOCUMENTS
from popcorn.hf.lora import around_attention
from popcorn.hf.rebind import rebinding_obstacle, rebound
from popcorn.hf.swap import Forward, recipe
from popcorn.kernels import rope

ROTATION = "apply_rotary_pos_emb"
EAGER = "eager_attention_forward"
FUNCTIONS = "ALL_ATTENTION_FUNCTIONS"


def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Any:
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


def interface_obstacle(stock: Any) -> str | None:
    namespace = inspect.unwrap(stock.forward).__globals__
    if getattr(namespace.get(EAGER), "__globals__", None) is not namespace:
        return f"something else has replaced {EAGER}"
    return rebinding_obstacle(stock.forward, FUNCTIONS) or rebinding_obstacle(stock.forward, "get_interface")


def attention_forward(stock: Any, rotary: bool = True, unmasked: bool = False, lora: bool = False) -> Forward:
    if lora:
        return around_attention(attention_forward(stock, rotary, unmasked))
    rotation = {ROTATION: rotate} if rotary else {}
    usual = rebound(stock.forward, **rotation)
    if not unmasked:
        return usual
    # Registering a function would need another name in the config, which other models may share and which is saved.
    functions = inspect.unwrap(stock.forward).__globals__[FUNCTIONS]
    ours = types.SimpleNamespace(get_interface=lambda *key: functools.partial(attend, functions.get_interface(*key)))
    dispatched = rebound(stock.forward, **rotation, **{FUNCTIONS: ours})

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return (dispatched if DOCUMENTS in kwargs or STEADY in kwargs else usual)(self, *args, **kwargs)

    return forward


def takes_no_mask(module: Any) -> bool:
    return recipe(module)[:3:2] == (attention_forward, True)
