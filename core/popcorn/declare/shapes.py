"""Shape patterns, read from jaxtyping annotations."""

import ast
import math
from collections.abc import Mapping
from typing import NamedTuple

from popcorn.errors import DeclarationError

ROWS = "..."


class Axis(NamedTuple):
    """One entry of a pattern. A variadic axis stands for any number of dimensions, and its size is their product."""

    name: str
    variadic: bool = False
    formula: bool = False

    def size(self, dims: Mapping[str, int]) -> int:
        if not self.formula:
            return dims[self.name]
        # Formulas come from the annotation in the op's own source, never from stored data.
        size: int | float = eval(self.name, {"__builtins__": {}}, dict(dims))
        # A symbolic size must stay one.
        return int(size) if isinstance(size, float) else size

    def needs(self) -> set[str]:
        if not self.formula:
            return {self.name}
        return {node.id for node in ast.walk(ast.parse(self.name)) if isinstance(node, ast.Name)}


Pattern = tuple[Axis, ...]


def parse(text: str, owner: str) -> Pattern:
    return tuple(_axis(word, f"{owner}_{place}") for place, word in enumerate(text.split()))


def _axis(word: str, private_name: str) -> Axis:
    word = word.rpartition("=")[2]
    if word == ROWS:
        return Axis(ROWS, variadic=True)
    if word.startswith("*") and word[1:].isidentifier():
        return Axis(word[1:], variadic=True)
    if word.startswith("_"):
        return Axis(private_name)
    if word.removeprefix("#").isidentifier():
        return Axis(word)
    try:
        ast.parse(word, mode="eval")
    except SyntaxError:
        raise DeclarationError(f"cannot read the axis {word!r}: use a name, a number, a formula or '...'") from None
    return Axis(word, formula=True)


def show(pattern: Pattern) -> str:
    return "[" + ", ".join(f"*{a.name}" if a.variadic and a.name != ROWS else a.name for a in pattern) + "]"


def shape_of(pattern: Pattern, dims: Mapping[str, int]) -> tuple[int, ...]:
    """The shape for these dims, with each variadic axis as one dimension."""
    return tuple(axis.size(dims) for axis in pattern)


def flat_shape(pattern: Pattern, shape: tuple[int, ...]) -> tuple[int, ...]:
    """`shape` with the dimensions of its variadic axis merged into one."""
    for place, axis in enumerate(pattern):
        if axis.variadic:
            end = len(shape) - (len(pattern) - place - 1)
            return (*shape[:place], math.prod(shape[place:end]), *shape[end:])
    return tuple(shape)


def place_of(pattern: Pattern, name: str | None) -> int | None:
    return next((place for place, axis in enumerate(pattern) if axis.name == name), None)
