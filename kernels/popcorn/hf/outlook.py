"""What dispatch would choose for a patched model's ops, in a usual training or decoding step on this machine."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from popcorn import KERNELS, Explanation
from popcorn.call.chooser import current_criteria
from popcorn.declare.plan import dims_for, usual_case
from popcorn.evidence.environment import default_device, environment_of

TOKENS = 8192
_FLOAT8 = ("float8_linear", "float8_qkv", "float8_mlp", "float8_norm")
LEAN = (
    *_FLOAT8,
    "experts",
    "causal_conv1d",
    "gated_delta_rule",
    "kda",
    "mamba2_scan",
    "layer_norm",
    "rms_norm_gated",
    "rms_norm",
    "add_rms_norm",
    "attn_varlen",
    "norm_rope",
    "linear_cross_entropy",
    "linear_logprobs",
)
DECODING = ("decode_attn", "decode_glu", "decode_qkv")
_LORA = ("lora_qkv", "lora_mlp", "lora_linear")
_OPS = {"lora": _LORA, "float8": _FLOAT8}


class Widths(NamedTuple):
    """Kept in place of the model, so that a report holds no weights."""

    hidden: int
    intermediate: int
    vocab: int
    q_heads: int
    kv_heads: int
    head_dim: int
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(model: Any) -> "Widths | None":
        """A size that the model does not state is 0."""
        text = text_config(model)
        if not (weights := list(model.parameters())):
            return None
        names = (
            "hidden_size",
            "intermediate_size",
            "vocab_size",
            "num_attention_heads",
            "num_key_value_heads",
            "head_dim",
        )
        hidden, intermediate, vocab, heads, kv_heads, width = (_size(text, name) for name in names)
        hidden = hidden or next((len(each) for each in weights if each.dim() == 1), 0)
        # A quantised or adapted layer's first parameter need not have the dtype that it computes in.
        dtypes = [each.dtype for each in weights if each.is_floating_point()] or [torch.float32]
        narrowest = min(dtypes, key=lambda dtype: (dtype.itemsize < 2, dtype.itemsize))
        attention = heads, kv_heads or heads, width or (heads and hidden // heads)
        return Widths(hidden, intermediate, vocab, *attention, narrowest, weights[0].device)

    def place(self) -> torch.device:
        """A trainer moves a model that is not yet on a GPU."""
        return self.device if self.device.type == "cuda" else default_device()

    def __str__(self) -> str:
        return f"{environment_of(self.place()).device}, at {TOKENS:,} tokens in {self.dtype_name}"

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")


def config_of(model: Any) -> Any:
    """The outermost transformers config in it, or None."""
    return next((each.config for each in model.modules() if hasattr(vars(each).get("config"), "model_type")), None)


def text_config(model: Any) -> Any:
    config = config_of(model)
    return config and config.get_text_config(decoder=True)


def _size(config: Any, name: str) -> int:
    size = vars(config).get(config.attribute_map.get(name, name)) if config else None
    return size if type(size) is int else 0


def choices(widths: Widths, switches: Iterable[str], options: dict[str, dict[str, Any]]) -> dict[str, Explanation]:
    names = [op for switch in switches for op in _OPS.get(switch, (switch,)) if op in KERNELS]
    return {name: _choice(name, widths, options.get(name, {})) for name in names}


def _choice(name: str, widths: Widths, changes: dict[str, Any]) -> Explanation:
    op, known = KERNELS[name], widths._asdict()
    known |= {"normalized_shape": widths.hidden, "hidden": widths.intermediate if "glu" in name else widths.hidden}
    if decodes := name in DECODING:
        known |= {"hidden": widths.hidden, "q_features": widths.q_heads * widths.head_dim}
        known |= dict.fromkeys(("k_features", "v_features"), widths.kv_heads * widths.head_dim)
    fixed = {dim: known.get(dim) or size for dim, size in op.spec.sizes.models[0].items()}
    dtype = "bfloat16" if name in _FLOAT8 else widths.dtype_name
    case = usual_case(op.spec, dims_for(op.spec, 1 if decodes else TOKENS, fixed), dtype, not decodes, changes)
    if name in _LORA:
        adapters = (each for each in case.dtypes if each.rpartition("_")[2] in ("a", "b"))
        case = case._replace(dtypes=case.dtypes | dict.fromkeys(adapters, "float32"))
    router = op._router
    router.look()
    criteria = current_criteria(lean=decodes or name in LEAN)
    return router.chooser.explain(case, widths.place(), router.scope.current(), criteria)
