"""Any op's reference under `torch.compile`."""

import functools
import os
import shutil

from popcorn.declare.manifest import Manifest
from popcorn.evidence.environment import TRITON_DISTRIBUTIONS, installed_version


@functools.cache
def _lacks_compiler() -> str | None:
    found = any(map(shutil.which, [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++", "cl"]))
    return None if found else "needs a C++ compiler for CPU tensors: install g++, or set CXX"


@functools.cache
def _lacks_triton() -> str | None:
    return None if installed_version(TRITON_DISTRIBUTIONS) else "needs triton for GPU tensors: pip install triton"


MANIFEST = Manifest(
    name="inductor",
    distributions=("torch",),
    versions=">=2.5.0.dev0",
    devices=("cuda", "cpu"),
    install="pip install 'torch>=2.5'",
    any_op="compiled:CompiledReference",
    needs={"cpu": _lacks_compiler, "cuda": _lacks_triton},
    slow_to_compile=True,
)
