"""The attention function of a patched model, for a call that has no mask."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from popcorn import PopcornError
from popcorn.hf.documents import DOCUMENTS, Documents
from popcorn.kernels import attn
from popcorn.kernels._precision import common_dtype

# The keyword that stands for a causal mask over whole rows. It says whether their shape is likely to come again.
STEADY = "popcorn_steady"


def attend(
    own: Callable[..., Any], module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, **options: Any
) -> Any:
    """One of transformers' attention functions, once it has the model's `own`."""
    if attention_mask is not None and attention_mask.numel():
        # A probe meets this, so such a model is never patched this way.
        raise PopcornError(
            f"{type(module).__name__} builds a mask of its own: patch with attn=False, attn_varlen=False"
        )
    documents: Documents | None = options.pop(DOCUMENTS, None)
    steady, keys = options.pop(STEADY, None), k.shape[2]
    window, softcap, sinks = window_cap_and_sinks(own, module, options)
    window = window if window and window < (keys if documents is None else documents.longest) else None
    if documents is not None and documents.dense and window is None:
        if steady is not None:
            documents = None
        elif module.config._attn_implementation == "sdpa":
            return own(module, q, k, v, None, **options)
    narrower = q.shape[3] - v.shape[3]
    whole = documents is None and window is None and q.shape[2] in (1, keys)
    if narrower and whole and module.config._attn_implementation == "sdpa":
        return own(module, q, k, v, None, **options)
    if documents is None and window is None and not steady:
        # cuDNN builds a plan for each new length. It takes no window, even one that hides nothing.
        window = keys
    function = attn if documents is None else documents.attend
    # Latent attention's values are narrower than its keys.
    inputs = [each.transpose(1, 2) for each in (q, k, F.pad(v, (0, narrower)) if narrower else v)]

    def run(sinks: Tensor | None, *inputs: Tensor) -> tuple[Tensor, None]:
        output = function(*inputs, True, options.get("scaling"), window, softcap, sinks, options.get("dropout", 0.0))
        return output[..., : v.shape[3]].contiguous() if narrower else output, None

    same = q.dtype is k.dtype is v.dtype and (sinks is None or sinks.dtype is q.dtype)
    if same and not torch.is_autocast_enabled(q.device.type):
        return run(sinks, *inputs)
    # Casting here lets one set of evidence serve every mix of weights and autocast.
    dtype = common_dtype(q, k, v)
    with torch.autocast(q.device.type, enabled=False):
        return run(None if sinks is None else sinks.to(dtype), *(each.to(dtype) for each in inputs))


def window_cap_and_sinks(own: Callable[..., Any], module: Any, options: dict[str, Any]) -> tuple[Any, Any, Any]:
    """What `own` and its mask would make of an attention's options."""
    if (softcap := options.get("softcap")) is not None and module.config._attn_implementation == "sdpa":
        _try_soft_cap(own)
        softcap = None
    # The mask takes its window from the config.
    return (options.get("sliding_window") and module.config.sliding_window) or None, softcap, options.get("s_aux")


def options_of(module: Any) -> dict[str, Any]:
    """What `attend` will be given, as far as the module's attributes tell."""
    softcap = getattr(module, "attn_logit_softcapping", None)
    capped = softcap is not None and module.config._attn_implementation != "sdpa"
    return {"causal": True, "softcap": softcap if capped else None, "sinks": getattr(module, "sinks", None) is not None}


@functools.cache
def _try_soft_cap(sdpa: Callable[..., Any]) -> None:
    """Some releases' function ignores a soft cap, and others raise. The patched model does as they do."""
    token = torch.zeros(1, 1, 1, 8, device="cpu")
    sdpa(None, token, token, token, None, softcap=1.0)
