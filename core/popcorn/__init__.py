"""Kernel dispatch for PyTorch: each call runs the fastest implementation proven to match its reference."""

import importlib
from pkgutil import extend_path
from types import ModuleType

# In a checkout, each folder holds a portion of this package.
__path__ = extend_path(__path__, __name__)

from popcorn.declare.domains import Activation, Domain, Labels, Logits, Mask, Parameter, Projection, Uniform
from popcorn.declare.manifest import Limit
from popcorn.declare.options import Choice, Free, Switch
from popcorn.declare.spec import Rule, Sizes
from popcorn.dispatch.explanation import Explanation
from popcorn.dispatch.op import Op
from popcorn.dispatch.registry import KERNELS, register_kernel
from popcorn.errors import (
    ArgumentError,
    BackendUnavailableError,
    BackendVersionError,
    CacheWarning,
    DeclarationError,
    DispatchError,
    FallbackWarning,
    PopcornError,
    UnvalidatedWarning,
)
from popcorn.evidence.record import Record

__version__ = "0.1.0"

__all__ = [
    "KERNELS",
    "Activation",
    "ArgumentError",
    "BackendUnavailableError",
    "BackendVersionError",
    "CacheWarning",
    "Choice",
    "DeclarationError",
    "DispatchError",
    "Domain",
    "Explanation",
    "FallbackWarning",
    "Free",
    "Labels",
    "Limit",
    "Logits",
    "Mask",
    "Op",
    "Parameter",
    "PopcornError",
    "Projection",
    "Record",
    "Rule",
    "Sizes",
    "Switch",
    "Uniform",
    "UnvalidatedWarning",
    "register_kernel",
]


def __getattr__(name: str) -> ModuleType:
    if name == "kernels":
        return importlib.import_module("popcorn.kernels")
    raise AttributeError(f"module 'popcorn' has no attribute {name!r}")
