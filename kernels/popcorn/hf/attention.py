"""An attention's own forward, with another `apply_rotary_pos_emb`. Masks, caches and kernels stay transformers'."""

import inspect
import types
from typing import Any

import torch
from torch import Tensor

from popcorn.hf.swap import Forward
from popcorn.kernels import rope

ROTATION = "apply_rotary_pos_emb"


def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Any:
    width = cos.shape[-1]
    if width == q.shape[-1]:
        return rope(q, k, cos, sin)
    new_q, new_k = rope(q[..., :width], k[..., :width], cos, sin)
    return torch.cat((new_q, q[..., width:]), -1), torch.cat((new_k, k[..., width:]), -1)


def rotation_obstacle(stock: Any) -> str | None:
    function = inspect.unwrap(stock.forward)
    if ROTATION not in function.__code__.co_names or _rebound(stock.forward, {}) is None:
        return f"its forward does not call {ROTATION} in a way that is known"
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


def attention_forward(stock: Any) -> Forward:
    forward = _rebound(stock.forward, {ROTATION: rotate})
    assert forward is not None
    return forward


def _rebound(function: Any, replacements: dict[str, Any]) -> Forward | None:
    """A copy of a function and of the decorators around it, in which some global names mean something else."""
    namespace, cells = function.__globals__, function.__closure__
    if (inner := getattr(function, "__wrapped__", None)) is None:
        # Dynamo takes globals that have a module's name for that module's own.
        namespace = {name: value for name, value in namespace.items() if name != "__name__"} | replacements
    else:
        holds = [cell.cell_contents is inner for cell in cells or ()]
        if not any(holds) or (replaced := _rebound(inner, replacements)) is None:
            return None
        cells = tuple(types.CellType(replaced) if held else cell for cell, held in zip(cells, holds, strict=True))
    # Dynamo keeps its compiled graphs on the code object.
    copy = types.FunctionType(function.__code__.replace(), namespace, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
