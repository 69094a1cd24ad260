"""Reads a cache entry's `kind`, the text that `OpSpec.kind` writes, back into its parts."""

import ast
import contextlib
import functools
import inspect
import re
from typing import Any, NamedTuple

import torch

from popcorn.declare.case import Case, short_dtype
from popcorn.declare.options import Choice, Switch
from popcorn.declare.spec import Dims, OpSpec, OptionParam

# An option's value may hold spaces, as a tuple's does.
_BETWEEN_WORDS = re.compile(r" (?=\w+[:=]|grad\(|(?:no_)?grad$)")


class Kind(NamedTuple):
    """`words` are the options, the autocast and any unusual gradients."""

    dtypes: dict[str, str]
    words: tuple[str, ...]
    grad: bool

    @property
    def floats(self) -> list[str]:
        return list(dict.fromkeys(short_dtype(dtype) for dtype in self.dtypes.values() if "float" in dtype))

    @property
    def dtype(self) -> str:
        """That of the first floating tensor, or else of the first tensor."""
        return next(iter([*self.floats, *self.dtypes.values()]), "unknown")

    def variant(self, usual: "Kind") -> str:
        """What sets it apart from the op's usual call."""
        tensors = [f"{name}:{short_dtype(dtype)}" for name, dtype in self.dtypes.items() if "float" in dtype]
        return " ".join(
            [
                *(tensors if len(self.floats) > 1 else ()),
                *(f"+{name}" for name in self.dtypes if name not in usual.dtypes),
                *(f"-{name}" for name in usual.dtypes if name not in self.dtypes),
                *(word for word in self.words if word not in usual.words),
            ]
        )

    def case(self, spec: OpSpec, dims: Dims) -> Case | None:
        """A case of this kind, with free numbers at their usual values. None if the op as now declared has none."""
        present, dims = [param for param in spec.tensors if param.name in self.dtypes], spec.with_added_dims(dims)
        needed = {name for param in present for axis in param.pattern for name in axis.needs()}
        known = all(isinstance(vars(torch).get(dtype), torch.dtype) for dtype in self.dtypes.values())
        if not known or len(present) != len(self.dtypes) or {*needed, *spec.sized_by} != dims.keys():
            return None
        written = dict(word.split("=", 1) for word in self.words if "=" in word)
        options = {option.name: _value(option, written.get(option.name)) for option in spec.options}
        learning = [p.name for p in present if (p.floating and not p.usually_frozen) or f"grad({p.name})" in self.words]
        return Case(dict(dims), self.dtypes, options, tuple(learning) if self.grad else (), written.get("autocast"))


def _value(option: OptionParam, written: str | None) -> Any:
    role = option.role
    if isinstance(role, Choice):
        for value in role.values:
            if repr(value) == written:
                return value
        with contextlib.suppress(ValueError, SyntaxError):
            return ast.literal_eval(written or "")
        return option.default
    if isinstance(role, Switch):
        return role.on if written else role.off
    return role.probe if option.default is inspect.Parameter.empty else option.default


@functools.cache
def read_kind(text: str) -> Kind:
    *words, mode = _BETWEEN_WORDS.split(text)
    tensors = [word for word in words if word.partition(":")[0].isidentifier() and ":" in word]
    dtypes = {name: dtype for name, _, dtype in (word.partition(":") for word in tensors)}
    return Kind(dtypes, tuple(word for word in words if word not in tensors), mode == "grad")
