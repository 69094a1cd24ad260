"""A case: everything about a call except its values."""

from typing import Any, NamedTuple

import torch

from popcorn.declare.shapes import ROWS

_DTYPE_NAMES = {value: str(value)[6:] for value in vars(torch).values() if isinstance(value, torch.dtype)}
_SHORT = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32", "float64": "fp64"}


def dtype_name(dtype: torch.dtype) -> str:
    return _DTYPE_NAMES[dtype]


def dtype_named(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def spelled_dtype(word: object) -> str:
    """The name of the dtype that a person means by `bf16`, `BF16` or `torch.bfloat16`."""
    name = str(word).strip().lower().removeprefix("torch.")
    dtype = vars(torch).get({short: long for long, short in _SHORT.items()}.get(name, name))
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"unknown dtype {word!r}: expected one like bf16, fp16, fp32 or int64")
    return dtype_name(dtype)


def short_dtype(name: str) -> str:
    return _SHORT.get(name, name)


class Case(NamedTuple):
    """`dtypes` names only the tensors that are present, and `grad` those that need a gradient."""

    dims: dict[str, int]
    dtypes: dict[str, str]
    options: dict[str, Any]
    grad: tuple[str, ...] = ()
    autocast: str | None = None

    def size_label(self) -> str:
        return " ".join(f"{'rows' if name == ROWS else name}={size}" for name, size in self.dims.items())

    def dtype_label(self) -> str:
        label = "/".join(dict.fromkeys(short_dtype(name) for name in self.dtypes.values() if "float" in name))
        return f"{label} under {short_dtype(self.autocast)} autocast" if self.autocast else label

    def __str__(self) -> str:
        options = [f"{name}={value!r}" for name, value in self.options.items() if name not in self.dims]
        mode = "forward+backward" if self.grad else "forward"
        return " ".join([f"({', '.join(self.dtypes)})", self.size_label(), self.dtype_label(), *options, mode])
