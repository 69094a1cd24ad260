"""cuDNN's fused attention, as torch wraps it."""

import torch

from popcorn.declare.manifest import Adapter, Limit, Manifest, absent, at_most, multiple_of, option_is
from popcorn.kernels._attention_limits import HALF_PRECISION, little_padding


def _lacks_cudnn() -> str | None:
    # On ROCm, torch calls MIOpen cuDNN.
    found = torch.version.cuda is not None and torch.backends.cudnn.is_available()
    return None if found else "needs a build of torch with cuDNN"


_LIMITS = (
    HALF_PRECISION,
    multiple_of("head_dim", 8),
    # Wider heads depend on the GPU and on cuDNN's version.
    at_most("head_dim", 128),
    option_is("window_size", None),
    option_is("softcap", None),
    absent("sinks"),
    Limit("needs seq = 1 or seq >= kv_seq / 2 if causal", lambda case: case.dims["seq"] == 1 or little_padding(case)),
)

MANIFEST = Manifest(
    name="cudnn",
    distributions=("torch",),
    versions=">=2.9.0.dev0",
    devices=("cuda",),
    install="pip install 'torch>=2.9'",
    adapters=(Adapter("attn", "attention:attn", _LIMITS),),
    needs={"cuda": _lacks_cudnn},
    min_capability=(8, 0),
)
