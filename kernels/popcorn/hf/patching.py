"""Decides, module by module, what to replace."""

import math
import sys
from importlib import metadata
from typing import Any

from torch.nn import Module

from popcorn import ArgumentError
from popcorn.hf import attention, head, lora, mask, mlp, norms, rotation, swap, tokenwise, trainers
from popcorn.hf.architectures import ARCHITECTURES, Part, recognise
from popcorn.hf.outlook import Widths
from popcorn.hf.rebind import rebinding_obstacle
from popcorn.hf.report import PatchReport, UnsupportedModelError
from popcorn.hf.routes import head_route

OFF = "switched off"
_NEEDS_FUSED_LOSS = "it needs linear_cross_entropy"
_ROUTE_NOTES = {"logits": "its lm_head has hooks, which must see the logits"}


def patch(
    model: Any,
    *,
    rms_norm: bool = True,
    add_rms_norm: bool | None = None,
    rope: bool = True,
    swiglu: bool = True,
    geglu: bool = True,
    linear_cross_entropy: bool = True,
    cross_entropy: bool = True,
    causal_mask: bool = True,
    recompute: float = 0.25,
    attn_varlen: bool = True,
    unpad: bool = True,
    skip_unlabelled: bool = True,
    attn: bool = True,
    lora: bool = True,
    linear_logprobs: bool = True,
    norm_rope: bool = True,
) -> PatchReport:
    """Changes this instance, in place. Each switch is named after its op; `add_rms_norm` follows `rms_norm` by default.

    `causal_mask` leaves out the mask where attention is plainly causal.
    `recompute` is the share of the MLPs that compute a large gate again in the backward rather than hold it.
    In training, `attn_varlen` attends within documents and windows with no mask, `unpad` leaves padding out of the
    layers, and `skip_unlabelled` leaves rows with no label out of the head. `attn` dispatches the attention of other
    calls that need no mask.
    `lora` fuses PEFT's adapters into their projections, whether they are added before or after.
    Given a trainer, it patches its model and its reference model; `linear_logprobs` then serves TRL's losses.
    """
    switches = {
        "rms_norm": rms_norm,
        "add_rms_norm": rms_norm if add_rms_norm is None else add_rms_norm,
        "rope": rope,
        "swiglu": swiglu,
        "geglu": geglu,
        "linear_cross_entropy": linear_cross_entropy,
        "cross_entropy": cross_entropy,
        "causal_mask": causal_mask,
        "attn_varlen": attn_varlen,
        "unpad": unpad,
        "skip_unlabelled": skip_unlabelled,
        "attn": attn,
        "lora": lora,
        "linear_logprobs": linear_logprobs,
        "norm_rope": norm_rope,
    }
    for name, value in switches.items():
        if not isinstance(value, bool):
            raise ArgumentError(f"patch: argument '{name}': expected True or False, got {value!r}")
    if not (isinstance(recompute, int | float) and 0 <= recompute <= 1):
        raise ArgumentError(f"patch: argument 'recompute': expected a share from 0 to 1, got {recompute!r}")
    options = {**switches, "recompute": recompute}
    if trainers.is_trainer(model):
        return trainers.patch_trainer(model, options)
    _require_known(model)
    unpatch(model)
    parts = [(name, module, part) for name, module in model.named_modules() if (part := recognise(module))]
    mlps = [module for _, module, part in parts if part.role == "MLP"]
    widths = next((Widths.of(module) for _, module, part in parts if part.role == "Attention"), None)
    report = PatchReport(parts[0][2].architecture.name, widths=widths)
    # The first layers' backward comes last, when memory is no longer short.
    patcher = _Patcher(switches, mlps[: math.ceil(recompute * len(mlps))], report)
    # Layers go first, since they check that their norm is still transformers' own. A head precedes its attentions.
    for name, module, part in sorted(parts, key=lambda each: each[2].role != "DecoderLayer"):
        getattr(patcher, _METHODS[part.role])(name, module, part)
    trainers.remember(model, options, report)
    return report


def unpatch(model: Any) -> None:
    """Undoes `patch`. A model that is not patched is left as it is."""
    if trainers.is_trainer(model):
        return trainers.unpatch_trainer(model)
    if not isinstance(model, Module):
        raise ArgumentError(f"unpatch: expected a model, got {type(model).__name__}")
    for module in model.modules():
        if swap.is_swapped(module):
            trainers.forget(module)
            swap.restore(module)


def _require_known(model: Any) -> None:
    if not isinstance(model, Module):
        raise UnsupportedModelError(f"patch: expected a transformers model, got {type(model).__name__}")
    if not any((part := recognise(module)) and part.role == "DecoderLayer" for module in model.modules()):
        kind = getattr(getattr(model, "config", None), "model_type", None)
        known = ", ".join(each.name for each in ARCHITECTURES.values())
        raise UnsupportedModelError(
            f"patch: {type(model).__name__}{f' (model type {kind!r})' if kind else ''} is not supported, and nothing "
            f"was changed. It knows transformers' own {known}; for another model, use the layers in popcorn.nn"
        )
    if (version := metadata.version("transformers")).partition(".")[0] != "5":
        raise UnsupportedModelError(f"patch: needs transformers 5, but {version} is installed; nothing was changed")


_METHODS = {
    "RMSNorm": "norm",
    "MLP": "mlp",
    "Attention": "attention",
    "DecoderLayer": "layer",
    "Model": "base",
    "TextModel": "base",
    "ForCausalLM": "head",
}


def _interface_obstacle(module: Module, part: Part) -> str | None:
    return swap.obstacle(module, part.stock) or attention.interface_obstacle(part.stock)


def _varlen_obstacle(module: Module, part: Part) -> str | None:
    return _interface_obstacle(module, part) or tokenwise.documents_obstacle(module.config)


class _Patcher:
    def __init__(self, switches: dict[str, bool], recomputing: list[Module], report: PatchReport) -> None:
        self._switches, self._recomputing, self.report = switches, recomputing, report

    def _takes(self, switch: str, name: str, reason: str | None) -> bool:
        if reason := reason if self._switches[switch] else OFF:
            self.report.left.setdefault(switch, {})[name] = reason
        else:
            self.report.replaced.setdefault(switch, []).append(name)
        return not reason

    def _takes_adapters(self, name: str, module: Module, reason: str | None) -> bool:
        """The report names the adapters that are there now, but the forward finds later ones too."""
        for projection, obstacle in lora.obstacles(module).items():
            self._takes("lora", f"{name}.{projection}", reason or obstacle)
        return self._switches["lora"] and not reason

    def norm(self, name: str, module: Module, part: Part) -> None:
        if self._takes("rms_norm", name, swap.obstacle(module, part.stock)):
            swap.swap(module, part.stock, norms.norm_forward, part.architecture.gemma)

    def layer(self, name: str, module: Module, part: Part) -> None:
        architecture = part.architecture
        norm = getattr(module, norms.fused_norm_name(architecture.gemma))
        norm_class = getattr(sys.modules[part.stock.__module__], f"{architecture.name}RMSNorm")
        reason = swap.obstacle(module, part.stock)
        if not isinstance(norm, norm_class) or norm_class.__module__ != part.stock.__module__:
            reason = "its norm is not transformers' own"
        elif swap.obstacle(norm, norm_class) or not swap.is_plain(norm):
            reason = "its norm has hooks or another forward, which must run"
        if self._takes("add_rms_norm", name, reason):
            swap.swap(module, part.stock, norms.layer_forward, architecture.gemma, architecture.phi, norm_class)

    def attention(self, name: str, module: Module, part: Part) -> None:
        rotary = self._takes("rope", name, swap.obstacle(module, part.stock) or rotation.rotation_obstacle(part.stock))
        unused = None if "linear_cross_entropy" in self.report.replaced else _NEEDS_FUSED_LOSS
        varlen = self._takes("attn_varlen", name, unused or _varlen_obstacle(module, part))
        dense = self._takes("attn", name, _interface_obstacle(module, part) or tokenwise.rows_obstacle(module.config))
        adapters = self._takes_adapters(name, module, swap.obstacle(module, part.stock))
        unfused = None if rotary and self._switches["rms_norm"] else "it needs rope and rms_norm"
        head_norms = part.architecture.head_norms and self._takes("norm_rope", name, unfused)
        if rotary or varlen or dense or adapters:
            swap.swap(module, part.stock, attention.attention_forward, rotary, varlen or dense, adapters, head_norms)

    def mlp(self, name: str, module: Module, part: Part) -> None:
        gate = mlp.gate_of(module)
        reason = swap.obstacle(module, part.stock) if gate else "its activation is neither SiLU nor the tanh GELU"
        switch = gate or ("geglu" if part.architecture.gemma else "swiglu")
        gated = self._takes(switch, name, reason)
        adapters = self._takes_adapters(name, module, None if gated else f"it needs {switch}")
        if gated:
            variant = (gate, part.architecture.phi, module in self._recomputing, adapters)
            swap.swap(module, part.stock, mlp.mlp_forward, *variant)

    def base(self, name: str, module: Module, part: Part) -> None:
        reason = swap.obstacle(module, part.stock) or rebinding_obstacle(part.stock.forward, mask.MASK)
        causal, dense = self._takes("causal_mask", name, reason), self._switches["attn"] and not reason
        relays = self._switches["add_rms_norm"] and not reason
        if causal or dense or relays:
            swap.swap(module, part.stock, mask.base_forward, causal, dense, self._switches["attn_varlen"], relays)

    def head(self, name: str, module: Any, part: Part) -> None:
        reason = swap.obstacle(module, part.stock) or head.loss_obstacle(module)
        fused = self._takes("linear_cross_entropy", name, reason or _ROUTE_NOTES.get(head_route(module.lm_head)))
        plain = self._takes("cross_entropy", name, reason)
        unused = None if fused else _NEEDS_FUSED_LOSS
        inner = ((each, found) for each in module.modules() if (found := recognise(each)) and found.role == "Attention")
        varlen = self._switches["attn_varlen"] and not any(_varlen_obstacle(*each) for each in inner)
        unpad = self._takes("unpad", name, unused or (None if varlen else "it needs attn_varlen in every layer"))
        labelled = self._takes("skip_unlabelled", name, unused)
        if fused or plain:
            variant = (part.architecture.gemma, fused, plain, varlen, unpad, labelled)
            swap.swap(module, part.stock, head.causal_forward, *variant)
