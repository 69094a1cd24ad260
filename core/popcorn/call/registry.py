"""Declares ops, and finds them by name."""

from collections.abc import Callable, Mapping
from typing import Any

from popcorn.call.op import Op
from popcorn.declare.annotations import declare
from popcorn.errors import DeclarationError
from popcorn.implementations.catalog import CATALOG, built_in_modules, loaded

KERNELS: Mapping[str, Op] = CATALOG


def register_kernel(name: str | None = None, **declaration: Any) -> Callable[[Callable[..., Any]], Op]:
    """Turns a jaxtyping-annotated reference into an op. The keywords are those of `annotations.declare`."""
    if callable(name):
        raise DeclarationError("register_kernel needs its parentheses: write @popcorn.register_kernel()")

    def register(reference: Callable[..., Any]) -> Op:
        spec = declare(reference, name, **declaration)
        if built_in_modules().get(spec.name, reference.__module__) != reference.__module__:
            raise DeclarationError(
                f"{spec.name!r} is one of Popcorn's ops: choose another name, or add to it with {spec.name}.register"
            )
        loaded[spec.name] = op = Op.create(spec)
        return op

    return register
