"""Sees through what accelerate, torch and TRL put around a forward on the instance, such as autocast."""

import types
from typing import Any

from torch.nn import Module

_TRANSPARENT = ("accelerate.", "torch.amp.", "torch._dynamo.", "popcorn.hf.trl_head")


def chain(forward: Any) -> list[Any]:
    """A function and all that it wraps, outermost first."""
    return [forward, *chain(forward.__wrapped__)] if hasattr(forward, "__wrapped__") else [forward]


def home(link: Any) -> str:
    """Where its code is from: a wrapper takes on the `__module__` of what it wraps."""
    return str(link.__globals__.get("__name__") if isinstance(link, types.FunctionType) else type(link).__module__)


def closure_of(function: Any) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells if cell != types.CellType()}


def _inner(link: Any) -> Any:
    """What a known wrapper passes a call on to. TRL's holds the forward that it found, and names the class's."""
    if isinstance(link, types.FunctionType) and home(link).startswith("trl."):
        return closure_of(link).get("original_forward")
    return getattr(link, "__wrapped__", None) if home(link).startswith(_TRANSPARENT) else None


def links(forward: Any) -> list[Any]:
    """A forward on the instance and all that it is seen to call, outermost first."""
    link = getattr(forward, "__func__", forward)
    return [] if link is None else [link, *links(_inner(link))]


def redirected(link: Any, module: Module, old: list[Any], new: Any) -> Any:
    """A copy of `link` that calls `new` where it calls one of `old`. If it is not seen to call any, `link` itself.

    A wrapper is never changed, since deep copies of a model share it.
    """
    if any(link is each for each in old):
        return new
    if isinstance(link, types.MethodType) and link.__self__ is module:
        function = redirected(link.__func__, module, old, new)
        return link if function is link.__func__ else types.MethodType(function, module)
    inner = _inner(link)
    if inner is None or (replaced := redirected(inner, module, old, new)) is inner:
        return link
    if isinstance(link, types.FunctionType):
        cells = tuple(types.CellType(replaced) if _holds(cell, inner) else cell for cell in link.__closure__ or ())
        copy: Any = types.FunctionType(link.__code__, link.__globals__, link.__name__, link.__defaults__, cells)
        copy.__kwdefaults__ = link.__kwdefaults__
    else:
        copy = object.__new__(type(link))
    vars(copy).update({name: replaced if value is inner else value for name, value in vars(link).items()})
    return copy


def _holds(cell: types.CellType, value: Any) -> bool:
    # An empty cell raises when it is read, but not when it is compared.
    return cell != types.CellType() and cell.cell_contents is value
