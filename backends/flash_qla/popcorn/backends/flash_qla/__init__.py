"""FlashQLA's TileLang kernels for the gated delta rule, on Hopper and Blackwell. Its backward has never been run."""

import os
import shutil

import torch

from popcorn.declare.manifest import USUAL_FLOATS, Adapter, Limit, Manifest, at_most, same_dtype
from popcorn.evidence.environment import installed_version

# The library has kernels for this width alone. Narrower heads are padded to it.
WIDTH = 128
_CAPABILITIES = ((9, 0), (10, 0), (10, 3), (12, 0), (12, 1))


def _lack() -> str | None:
    """The library picks its kernels for the first GPU, and TileLang looks for its compiler in these places."""
    if torch.version.hip or torch.cuda.get_device_capability(0) not in _CAPABILITIES:
        return "needs compute capability 9.0, 10.0, 10.3, 12.0 or 12.1"
    named = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or shutil.which("nvcc")
    if not (named or installed_version(("nvidia-cuda-nvcc",)) or os.path.exists("/usr/local/cuda")):
        return "needs nvcc, from CUDA 12.8 or later: put it on the PATH, or set CUDA_HOME"
    return None


_LIMITS = (
    Limit("needs float16 or bfloat16", lambda case: case.dtypes["q"] != "float32"),
    same_dtype("q", "k", "v"),
    at_most("key_dim", WIDTH),
    at_most("value_dim", WIDTH),
)

MANIFEST = Manifest(
    name="flash_qla",
    distributions=("flash-qla",),
    versions=">=0.1.3,<0.2",
    devices=("cuda",),
    install="pip install 'flash-qla>=0.1.3,<0.2'",
    adapters=(Adapter("gated_delta_rule", "recurrence:gated_delta_rule", _LIMITS),),
    limits=(USUAL_FLOATS,),
    needs={"cuda": _lack},
    min_capability=(9, 0),
    slow_to_compile=True,
)
