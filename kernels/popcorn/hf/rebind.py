"""Reuses one of transformers' own forwards, with some of the functions that it calls exchanged."""

import inspect
import types
from typing import Any

from popcorn.hf.swap import Forward


def names_in(function: Any) -> set[str]:
    """The globals and attributes that it reads, under its decorators and within its lambdas."""

    def within(code: types.CodeType) -> set[str]:
        return set(code.co_names).union(*(within(each) for each in code.co_consts if isinstance(each, types.CodeType)))

    code = getattr(inspect.unwrap(function), "__code__", None)
    return within(code) if code else set()


def rebinding_obstacle(function: Any, name: str | None = None) -> str | None:
    if _rebound(function, {}) is None:
        return "its forward has a decorator that is not known"
    calls = name is None or name in names_in(function)
    return None if calls else f"its forward does not call {name}"


def rebound(function: Any, **replacements: Any) -> Forward:
    copy = _rebound(function, replacements)
    assert copy is not None
    return copy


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
