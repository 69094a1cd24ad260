"""Holds what was read from a file to its class's annotations, so that a bad value is met there and not in a call."""

import functools
import typing
from collections.abc import Callable
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar

Value = TypeVar("Value")
# What parsing a damaged file can raise.
DAMAGE = (AttributeError, LookupError, RecursionError, TypeError, ValueError)
_PLAIN: dict[type, set[type]] = {str: {str}, int: {int}, float: {int, float}, bool: {bool}, NoneType: {NoneType}}


def well_typed(value: Value) -> Value:
    """Raises TypeError unless every field of this named tuple or dataclass is as annotated."""
    kind: type = type(value)
    if not _test(kind)(value):
        raise TypeError(f"a field of {kind.__name__} has the wrong type")
    return value


@functools.cache
def _test(hint: Any) -> Callable[[Any], bool]:
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if hint is Any:
        return lambda value: True
    if origin is Literal:
        return parts.__contains__
    members = parts if origin is UnionType else [hint]
    if all(member in _PLAIN for member in members):
        allowed = {kind for member in members for kind in _PLAIN[member]}
        return lambda value: type(value) in allowed
    tests = [_test(part) for part in parts if part is not ...]
    if origin in (UnionType, typing.Union):
        return lambda value: any(test(value) for test in tests)
    if origin is dict:
        return lambda value: type(value) is dict and all(map(tests[0], value)) and all(map(tests[1], value.values()))
    if origin in (list, tuple):
        return lambda value: type(value) is origin and all(map(tests[0], value))
    fields = [(name, _test(each)) for name, each in typing.get_type_hints(hint).items()]
    return lambda value: isinstance(value, hint) and all(test(getattr(value, name)) for name, test in fields)
