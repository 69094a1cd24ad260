"""`patch(model, cuda_graphs=True)`: transformers' own sampling loop, whose model call replays a CUDA graph.

The prompt runs as it always does. Its keys and values then move to a preallocated cache, where `step` decodes a token
with every length on the device. `capture` records that, and `generating` keeps it one step ahead of the loop.
"""

from importlib import metadata
from typing import Any

import torch
from packaging.version import Version
from torch.nn import Module

from popcorn import ArgumentError
from popcorn.hf.decode.held import HELD, SWITCH
from popcorn.hf.report import PatchReport

# Its loop is the earliest that this was seen to fit.
_EARLIEST = (5, 17)


def switch_on(model: Module, report: PatchReport) -> None:
    """For a model that has just been patched."""
    if not (generators := {name: each for name, each in model.named_modules() if hasattr(type(each), "_sample")}):
        report.left[SWITCH] = {"": "it has no `generate` from transformers"}
    elif Version(metadata.version("transformers")).release < _EARLIEST:
        report.left[SWITCH] = dict.fromkeys(generators, "it needs transformers {}.{} or later".format(*_EARLIEST))
    else:
        # This imports transformers.
        from popcorn.hf.decode import rule

        for name, generator in generators.items():
            rule.apply(generator, name, report)


def forget(module: Module) -> None:
    HELD.pop(module, None)


def release_graphs(model: Any) -> None:
    """Frees the cache and the graph that `generate` keeps under `cuda_graphs=True`. Its next call makes new ones."""
    if not isinstance(model, Module):
        raise ArgumentError(f"release_graphs: expected a model, got {type(model).__name__}")
    for module in model.modules():
        if held := HELD.get(module):
            held.key = held.step = None
    torch.cuda.empty_cache()
