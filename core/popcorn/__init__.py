"""Kernel dispatch for PyTorch: each call runs the fastest implementation proven to match its reference."""

import importlib
from pkgutil import extend_path
from typing import TYPE_CHECKING, Any

# In a checkout, each folder holds a portion of this package.
__path__ = extend_path(__path__, __name__)

from popcorn import _released  # noqa: F401
from popcorn.call.op import Op
from popcorn.call.registry import KERNELS, register_kernel
from popcorn.call.settings import objective, set_objective, trace
from popcorn.declare.domains import Activation, Boundaries, Domain, Labels, Logits, Mask, Parameter, Projection, Uniform
from popcorn.declare.manifest import Adapter, Limit, Manifest
from popcorn.declare.options import Choice, Defaulted, Free, Random, Switch
from popcorn.declare.spec import Rule, Sizes, Use
from popcorn.errors import (
    ArgumentError,
    BackendUnavailableError,
    BackendVersionError,
    CacheWarning,
    DeclarationError,
    DispatchError,
    FallbackWarning,
    FileFormatError,
    PopcornError,
    UnknownOpError,
    UnvalidatedWarning,
)
from popcorn.evidence.record import Record
from popcorn.selection.explanation import Explanation

if TYPE_CHECKING:
    from popcorn.bench.tune import tune
    from popcorn.call.freezing import freeze, load_frozen
    from popcorn.hf import patch, release_graphs, unpatch

__version__ = "0.1.0"

__all__ = [
    "KERNELS",
    "Activation",
    "Adapter",
    "ArgumentError",
    "BackendUnavailableError",
    "BackendVersionError",
    "Boundaries",
    "CacheWarning",
    "Choice",
    "DeclarationError",
    "Defaulted",
    "DispatchError",
    "Domain",
    "Explanation",
    "FallbackWarning",
    "FileFormatError",
    "Free",
    "Labels",
    "Limit",
    "Logits",
    "Manifest",
    "Mask",
    "Op",
    "Parameter",
    "PopcornError",
    "Projection",
    "Random",
    "Record",
    "Rule",
    "Sizes",
    "Switch",
    "Uniform",
    "UnknownOpError",
    "UnvalidatedWarning",
    "Use",
    "freeze",
    "load_frozen",
    "objective",
    "patch",
    "register_kernel",
    "release_graphs",
    "set_objective",
    "trace",
    "tune",
    "unpatch",
]

# Where each name lives that is imported only when it is first used.
_LATER = {
    "freeze": "popcorn.call.freezing",
    "load_frozen": "popcorn.call.freezing",
    "patch": "popcorn.hf",
    "release_graphs": "popcorn.hf",
    "unpatch": "popcorn.hf",
    "tune": "popcorn.bench.tune",
}


def __getattr__(name: str) -> Any:
    if name in ("kernels", "nn", "hf", "dispatch"):
        return importlib.import_module(f"popcorn.{name}")
    if name in _LATER:
        return getattr(importlib.import_module(_LATER[name]), name)
    raise AttributeError(f"module 'popcorn' has no attribute {name!r}")
