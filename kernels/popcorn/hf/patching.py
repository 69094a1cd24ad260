"""Asks the rules about each module of a model, and replaces what they recognise."""

import functools
import math
from collections.abc import Callable
from importlib import metadata
from typing import Any

from packaging.version import Version
from torch.nn import Embedding, Module

from popcorn import ArgumentError
from popcorn.hf import (
    attending,
    attention,
    decode,
    experts,
    float8_conversion,
    forecast,
    head,
    lora,
    mask,
    mixers,
    mlp,
    norms,
    outer,
    own_head,
    swap,
    tokenwise,
    trainers,
)
from popcorn.hf.layers import DENSE, FEATURES, FLAT, LAYOUTS, attentions_in, layers_of
from popcorn.hf.outlook import Widths, config_of
from popcorn.hf.probe import probing
from popcorn.hf.rebind import rebinding_obstacle
from popcorn.hf.replica import is_linear, note_flattened, shapes_of, unwrapped
from popcorn.hf.report import PatchReport, UnsupportedModelError
from popcorn.hf.routes import head_route
from popcorn.hf.rules import base as base_rule
from popcorn.hf.rules import head as head_rule
from popcorn.hf.rules import layer as layer_rule
from popcorn.hf.rules import mlp as mlp_rule
from popcorn.hf.rules import norm as norm_rule
from popcorn.hf.rules import outer as outer_rule
from popcorn.hf.rules.answers import ask, remembering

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
    layer_norm: bool = True,
    rms_norm_gated: bool = True,
    experts: bool = True,
    mixers: bool = True,
    cuda_graphs: bool = False,
    float8: bool = False,
) -> PatchReport:
    """Changes this instance, in place. Each switch is named after its op; `add_rms_norm` follows `rms_norm` by default.

    `causal_mask` leaves out the mask where attention is plainly causal.
    `recompute` is the share of the MLPs that compute a large gate again in the backward rather than hold it.
    In training, `attn_varlen` attends within documents and windows with no mask, `unpad` leaves padding out of the
    layers, and `skip_unlabelled` leaves rows with no label out of the head. `attn` dispatches the attention of other
    calls that need no mask.
    `mixers` dispatches the convolutions and recurrences of hybrid models.
    `lora` fuses PEFT's adapters into their projections, whether they are added before or after.
    `cuda_graphs` replays the decoding step of `generate` over a cache that stays until `release_graphs`.
    `float8` trains with the products of the attentions' and the MLPs' linear layers in float8.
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
        "layer_norm": layer_norm,
        "rms_norm_gated": rms_norm_gated,
        "experts": experts,
        "mixers": mixers,
        "cuda_graphs": cuda_graphs,
        "float8": float8,
    }
    for name, value in switches.items():
        if not isinstance(value, bool):
            raise ArgumentError(f"patch: argument '{name}': expected True or False, got {value!r}")
    if not (isinstance(recompute, int | float) and 0 <= recompute <= 1):
        raise ArgumentError(f"patch: argument 'recompute': expected a share from 0 to 1, got {recompute!r}")
    options = {**switches, "recompute": recompute}
    if trainers.is_trainer(model):
        return trainers.patch_trainer(model, options)
    _require_supported(model)
    if float8:
        float8_conversion.require_device(model)
    unpatch(model)
    patcher = _Patcher(model, switches, recompute)
    with probing(), remembering():
        patcher.decide()
    if not (patcher.report.replaced or patcher.report.left):
        raise UnsupportedModelError(
            f"patch: nothing in {type(model).__name__} is a norm, a gated MLP, an attention or a head that a rule "
            "recognises, so nothing was changed; the layers in popcorn.nn can be put in by hand"
        )
    patcher.apply()
    if float8:
        float8_conversion.convert(model, patcher.report)
    if cuda_graphs:
        decode.switch_on(model, patcher.report)
    trainers.remember(model, options, patcher.report)
    forecast.announce(model, patcher.report)
    return patcher.report


def unpatch(model: Any) -> None:
    """Undoes `patch`. A model that is not patched is left as it is."""
    if trainers.is_trainer(model):
        return trainers.unpatch_trainer(model)
    if not isinstance(model, Module):
        raise ArgumentError(f"unpatch: expected a model, got {type(model).__name__}")
    for module in model.modules():
        forecast.withdraw(module)
        decode.forget(module)
        if swap.is_swapped(module):
            trainers.forget(module)
            float8_conversion.release(module)
            swap.restore(module)


def _require_supported(model: Any) -> None:
    if not isinstance(model, Module):
        raise UnsupportedModelError(
            f"patch: expected a transformers model or another nn.Module, got {type(model).__name__}"
        )
    needs_it = any(type(module).__module__.startswith("transformers.") for module in model.modules())
    if needs_it and not (4, 57) <= (version := Version(metadata.version("transformers"))).release < (6,):
        raise UnsupportedModelError(
            f"patch: needs transformers 4.57 or 5, but {version} is installed; nothing was changed"
        )


def _family(model: Any) -> str:
    config = config_of(model)
    return type(config).__name__.removesuffix("Config").removesuffix("Text") if config else type(model).__name__


def _reason(found: Any) -> str | None:
    return found if isinstance(found, str) else None


def _is_candidate(module: Module) -> bool:
    stock = swap.stock_class(module)
    return not (is_linear(module) or stock is Module or stock.__module__.startswith("popcorn."))


class _Patcher:
    """Nothing changes until every rule has answered, so each sees the model as it was given."""

    def __init__(self, model: Module, switches: dict[str, bool], recompute: float) -> None:
        note_flattened(model)
        self._switches, self._recompute = switches, recompute
        self._names = {module: name for name, module in model.named_modules() if module is unwrapped(module)}
        self.report = PatchReport(_family(model), widths=Widths.of(model))
        self._swaps: list[Callable[[], None]] = []
        self._candidates = list(filter(_is_candidate, self._names))
        self._mixers: dict[Module, bool] = {}
        self._outers: dict[Module, tuple[str]] = {}
        self._recognised: set[Module] = set()
        # By base model, whether the fused loss serves it, and why its batches cannot be flat.
        self._under_fused_loss: set[Module] = set()
        self._unflattened: dict[Module | None, str | None] = {}

    def decide(self) -> None:
        self._each(norm_rule.form_of, self._norm)
        self._each(layer_rule.form_of, self._layer)
        self._each(experts.experts_variant, self._experts)
        self._each(mixers.mixer_variant, self._mixer)
        self._each(outer_rule.form_of, self._outer)
        heads = {module: form for module in self._names if (form := self._head_form(module))}
        fused = {module: self._takes_loss(module, form) for module, form in heads.items()}
        for module in filter(base_rule.is_base, self._names):
            self._base(module)
        mlps = [module for module in self._candidates if isinstance(ask(mlp_rule.form_of, module), tuple)]
        # The first layers' backward comes last, when memory is no longer short.
        self._each(mlp_rule.form_of, functools.partial(self._mlp, {*mlps[: math.ceil(self._recompute * len(mlps))]}))
        for module, form in heads.items():
            self._head(module, form, *fused[module])
        self._note_the_rest()

    def apply(self) -> None:
        for each in self._swaps:
            each()

    def _each(self, rule: Callable[[Any], Any], act: Callable[[Any, Any], None]) -> None:
        for module in self._candidates:
            if (found := ask(rule, module)) is not None:
                act(module, found)

    def _takes(self, switch: str, module: Module, reason: str | None, part: str = "") -> bool:
        self._recognised.add(module)
        name = self._names[module] + part
        if reason := reason if self._switches[switch] else OFF:
            self.report.left.setdefault(switch, {})[name] = reason
        else:
            self.report.replaced.setdefault(switch, []).append(name)
        return not reason

    def _takes_adapters(self, module: Module, reason: str | None) -> bool:
        """The report names the adapters that are there now, but the forward finds later ones too."""
        for projection, obstacle in lora.obstacles(module).items():
            self._takes("lora", module, reason or obstacle, f".{projection}")
        return self._switches["lora"] and not reason

    def _swap(self, module: Module, maker: swap.Maker, *variant: Any) -> None:
        self._swaps.append(functools.partial(swap.swap, module, swap.stock_class(module), maker, *variant))

    def _norm(self, module: Module, form: Any) -> None:
        if self._takes(getattr(form, "op", "rms_norm"), module, swap.obstacle(module) or _reason(form)):
            self._swap(module, norms.norm_forward, False, form)

    def _layer(self, module: Module, variant: Any) -> None:
        if not (reason := swap.obstacle(module) or _reason(variant)):
            norm = getattr(module, norms.fused_norm_name(variant[0]))
            watched = swap.obstacle(norm) or not swap.is_plain(norm)
            reason = "its norm has hooks or another forward, which must run" if watched else None
        if self._takes("add_rms_norm", module, reason):
            self._swap(module, norms.layer_forward, *variant)

    def _mlp(self, recomputing: set[Module], module: Module, found: Any) -> None:
        gate, form = ("swiglu", None) if _reason(found) else found
        gated = self._takes(gate, module, swap.obstacle(module) or _reason(found))
        adapters = self._takes_adapters(module, None if gated else f"it needs {gate}")
        if gated:
            self._swap(module, mlp.mlp_forward, gate, False, module in recomputing, adapters, form)

    def _experts(self, module: Module, variant: Any) -> None:
        if self._takes("experts", module, swap.obstacle(module) or _reason(variant)):
            self._swap(module, experts.experts_forward, *variant)
            self.report.options["experts"] = experts.options_of(module, variant)

    def _mixer(self, module: Module, variant: Any) -> None:
        if self._takes("mixers", module, swap.obstacle(module) or _reason(variant)):
            self._swap(module, mixers.mixer_forward, *variant)
            self.report.mixer_ops.update(variant[0])
            self._mixers[module] = variant[1]

    def _outer(self, module: Module, variant: Any) -> None:
        if self._takes("causal_mask", module, swap.obstacle(module) or _reason(variant)):
            self._swap(module, outer.outer_forward, *variant)
            self._outers[module] = variant

    def _prepare(self, real: Module, copy: Module) -> None:
        if real in self._outers:
            swap.swap(copy, swap.stock_class(copy), outer.outer_forward, *self._outers[real])
        if real in self._mixers:
            swap.swap(copy, swap.stock_class(copy), mixers.forward_on_ops, self._mixers[real], True)

    def _head_form(self, module: Module) -> Any:
        if head_rule.path_of(module) is None:
            return None
        own_loss = "it has a loss function of its own" if own_head.has_own_loss(module) else None
        return swap.obstacle(module) or own_loss or head_rule.form_of(module, self._prepare)

    def _takes_loss(self, module: Module, form: Any) -> tuple[bool, bool]:
        reason = _reason(form) or _ROUTE_NOTES.get(head_route(module.get_submodule(form.path)))
        if fused := self._takes("linear_cross_entropy", module, reason):
            self._under_fused_loss.update(module.modules())
        return fused, bool(_reason(form) or form.output) and self._takes("cross_entropy", module, _reason(form))

    def _head(self, module: Module, form: Any, fused: bool, plain: bool) -> None:
        base = unwrapped(module.get_submodule(form.base)) if not _reason(form) and form.base else None
        unused = None if fused else _NEEDS_FUSED_LOSS
        unpad = self._takes("unpad", module, unused or self._unflattened.get(base, "no probe covers its layers"))
        labelled, varlen = self._takes("skip_unlabelled", module, unused), self._switches["attn_varlen"]
        if (fused or plain) and form.output:
            self._swap(module, head.causal_forward, form.capped, fused, plain, varlen, unpad, labelled, form.output)
        elif fused:
            self._swap(module, own_head.own_forward, form.path, form.base, varlen, unpad, labelled)

    def _base(self, module: Any) -> None:
        layers = [unwrapped(layer) for layer in layers_of(module)]
        self._recognised.update(layers)
        inner = list(dict.fromkeys(each for layer in layers for each in attentions_in(layer)))
        reason = swap.obstacle(module) or rebinding_obstacle(swap.stock_class(module).forward)
        found = base_rule.survey(module, self._prepare)
        unmasked = [self._attention(each, found, reason, module in self._under_fused_loss) for each in inner]
        reason_against_flat = (
            None if all(unmasked) and self._switches["attn_varlen"] else "it needs attn_varlen in every layer"
        )
        self._unflattened[module] = reason or reason_against_flat or found.obstacles.get(FLAT)
        builds_masks = not reason and not rebinding_obstacle(swap.stock_class(module).forward, mask.MASK)
        causal = (builds_masks or bool(reason)) and self._takes("causal_mask", module, reason)
        if not reason:
            layouts = tuple(each for each in (*LAYOUTS, FEATURES) if each not in found.obstacles)
            switches = (self._switches[name] for name in ("attn", "attn_varlen", "add_rms_norm"))
            self._swap(module, mask.base_forward, causal, *switches, layouts)

    def _attention(self, module: Any, found: base_rule.Survey, of_base: str | None, fused_loss: bool) -> bool:
        """Returns whether it takes documents."""
        stock, own = swap.stock_class(module), swap.obstacle(module)
        styles = found.styles[stock]
        rotary = styles is not None and self._takes(
            "rope", module, own or _reason(styles) or found.obstacles.get("rope")
        )
        interface = own or of_base or attention.interface_obstacle(stock)
        unused, differs = None if fused_loss else _NEEDS_FUSED_LOSS, found.obstacles.get(DENSE)
        varlen = self._takes(
            "attn_varlen", module, unused or interface or tokenwise.documents_obstacle(module.config) or differs
        )
        dense = self._takes("attn", module, interface or tokenwise.rows_obstacle(module.config) or differs)
        if varlen or dense:
            self.report.options.update(dict.fromkeys(("attn", "attn_varlen"), attending.options_of(module)))
        stateful = "it keeps state" if base_rule.keeps_state(stock.forward) else None
        fixed = own or attention.interface_obstacle(stock) or stateful
        adapters = self._takes_adapters(module, fixed)
        unfused = None if rotary and self._switches["rms_norm"] else "it needs rope and rms_norm"
        head_norms = base_rule.has_head_norms(module, styles)
        head_norms = head_norms and self._takes(
            "norm_rope", module, unfused or fixed or found.obstacles.get("norm_rope")
        )
        if rotary or varlen or dense or adapters:
            self._swap(
                module, attention.attention_forward, styles if rotary else (), varlen or dense, adapters, head_norms
            )
        return varlen

    def _note_the_rest(self) -> None:
        """Those that compute with weights of their own or with plain layers, and that are not torch's."""
        for module, name in self._names.items():
            if module in self._recognised:
                continue
            stock = swap.stock_class(module)
            computes = shapes_of(module) or any(map(is_linear, module.children()))
            library = stock.__module__.startswith(("torch.", "peft.", "popcorn.")) or is_linear(module)
            library = library or isinstance(module, Embedding)
            if computes and not library:
                self.report.unrecognised.setdefault(stock.__name__, []).append(name)
