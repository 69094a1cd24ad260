"""Recognises the functions by which an attention applies its rotary embedding."""

import functools
import inspect
from typing import Any

import torch

from popcorn.hf.probe import agree, rows
from popcorn.hf.rebind import rebinding_obstacle
from popcorn.hf.rotation import ROTATION, STYLES

Styles = tuple[tuple[str, str], ...]


def styles_of(stock: Any) -> Styles | str | None:
    """Each function's name, with its style."""
    forward = inspect.unwrap(stock.forward)
    names = [name for name in forward.__code__.co_names if name.startswith(ROTATION) and name in forward.__globals__]
    if not names:
        return None
    found = tuple((name, style) for name in names if (style := _style(forward.__globals__[name])))
    return rebinding_obstacle(stock.forward, names[0]) or found or f"its {names[0]} is none of the known rotations"


def _style(function: Any) -> str | None:
    q, k, angles = rows(3, 3, 8), rows(3, 3, 8), torch.randn(6, 3, 4, dtype=torch.float64)
    for name, style in STYLES.items():
        tables = style.table(angles.cos()), style.table(angles.sin())
        inputs, options = ((q,), {"unsqueeze_dim": 2}) if style.alone else ((q, k), {})
        ours, theirs = (functools.partial(each, *inputs, *tables, **options) for each in (style.function, function))
        if agree(ours, theirs, inputs):
            return name
    return None
