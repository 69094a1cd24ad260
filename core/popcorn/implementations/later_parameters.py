"""Keeps an implementation working after its op has gained parameters."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from popcorn.declare.manifest import Limit, absent, option_is
from popcorn.declare.spec import OpSpec
from popcorn.errors import DispatchError


def parameters_left_out(spec: OpSpec, function: Callable[..., Any]) -> tuple[str, ...]:
    """The op's added parameters, from the first for which the function has no place."""
    try:
        own = inspect.signature(function).parameters if spec.added else {}
    except (TypeError, ValueError):
        return ()
    if any(each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in own.values()):
        # It may hand its arguments on to something that has no place for them, and a rewritten call is right anyway.
        return spec.added if spec.without_added and own.keys().isdisjoint(spec.added) else ()
    return spec.added[max(0, len(own) - len(spec.positional) + len(spec.added)) :]


def limits_for(spec: OpSpec, left_out: Sequence[str]) -> list[Limit]:
    if spec.without_added:
        return []
    defaults = {option.name: option.default for option in spec.options}
    return [option_is(name, defaults[name]) if name in defaults else absent(name) for name in left_out]


def leaving_out(spec: OpSpec, function: Callable[..., Any], left_out: Sequence[str]) -> Callable[..., Any]:
    if not left_out:
        return function
    if rewritten := spec.without_added:
        defaults = [spec.signature.parameters[name].default for name in spec.added[: -len(left_out)]]
        return lambda *arguments: function(*rewritten(*arguments), *defaults)
    kept, defaults = len(spec.positional) - len(left_out), [spec.signature.parameters[n].default for n in left_out]

    def call(*arguments: Any) -> Any:
        for name, value, default in zip(left_out, arguments[kept:], defaults, strict=True):
            if value is not default and (default is None or value != default):
                raise DispatchError(f"{spec.name}: this implementation has no parameter {name!r}")
        return function(*arguments[:kept])

    return call
