"""Popcorn's ops. `from popcorn.kernels import rms_norm` loads that op alone."""

from popcorn.call.op import Op
from popcorn.call.registry import KERNELS
from popcorn.declare.messages import unknown_name
from popcorn.implementations.catalog import built_in_modules

__all__ = list(built_in_modules())


def __getattr__(name: str) -> Op:
    if name not in built_in_modules():
        raise AttributeError(f"popcorn.kernels: {unknown_name('op', name, built_in_modules())}")
    op = globals()[name] = KERNELS[name]
    return op


def __dir__() -> list[str]:
    return list(built_in_modules())
