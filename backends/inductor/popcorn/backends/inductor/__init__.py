"""Any op's reference under `torch.compile`."""

import functools
import os
import shutil

import torch

from popcorn.declare.manifest import Limit, Manifest
from popcorn.evidence.environment import TRITON_DISTRIBUTIONS, installed_version


@functools.cache
def _lacks_compiler() -> str | None:
    found = any(map(shutil.which, [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++", "cl"]))
    return None if found else "needs a C++ compiler for CPU tensors: install g++, or set CXX"


@functools.cache
def _lacks_triton() -> str | None:
    return None if installed_version(TRITON_DISTRIBUTIONS) else "needs triton for GPU tensors: pip install triton"


# Older releases leave the autocast dtype out of their cache's key, so one dtype's program would serve the other.
_ONE_AUTOCAST_DTYPE = Limit(
    "needs torch 2.13 under float16 autocast",
    lambda case: case.autocast != "float16" or torch.__version__ >= "2.13",
)

MANIFEST = Manifest(
    name="inductor",
    distributions=("torch",),
    versions=">=2.5.0.dev0",
    devices=("cuda", "cpu"),
    install="pip install 'torch>=2.5'",
    any_op="compiled:CompiledReference",
    limits=(_ONE_AUTOCAST_DTYPE,),
    needs={"cpu": _lacks_compiler, "cuda": _lacks_triton},
    slow_to_compile=True,
)
