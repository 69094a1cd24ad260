"""The forwards of a norm, and of a decoder layer that fuses its residual adds into norms."""

import inspect
import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from popcorn.call.op import Op
from popcorn.hf.float8 import is_learning
from popcorn.hf.layers import layers_of
from popcorn.hf.relay import RELAY, Relay
from popcorn.hf.swap import Forward, all_modules_have_hooks, by_name, is_plain, own_recipe
from popcorn.kernels import add_rms_norm, float8_norm, layer_norm, rms_norm, rms_norm_gated, swiglu

MIXER, WEIGHTS, _LOCAL = "linear_attn", "output_attentions", "position_embeddings_local"


def _promoted(y: Tensor, weight: Tensor) -> Tensor:
    return y if y.dtype is weight.dtype else y.to(torch.promote_types(y.dtype, weight.dtype))


def _at_any_length(op: Op, x: Tensor, *rest: Any) -> Any:
    """In training, a kernel and torch's norm tie near usual lengths. Choosing by length would compile in mid-run."""
    if torch.is_grad_enabled() and type(x) is Tensor and not torch.compiler.is_compiling():
        return op.lean(x, *rest, otherwise=op.reference)
    return op(x, *rest)


class NormForm(NamedTuple):
    """`eps`, `weight` and `bias` name attributes, though `eps` may be the number itself. Pickles name this class.

    If it `promotes`, its result is as wide as its weight. `gate` is the activation of a gate after the norm, or
    "before" for SiLU's before it. A row is normalised in `groups` parts. With `float8`, layers in float8 read it.
    """

    eps: str | float
    offset: float = 0.0
    promotes: bool = False
    centred: bool = False
    weight: str | None = "weight"
    bias: str | None = None
    gate: str = ""
    groups: int = 1
    float8: bool = False

    @property
    def op(self) -> str:
        return "layer_norm" if self.centred else "rms_norm_gated" if self.gate else "rms_norm"

    @property
    def is_plain(self) -> bool:
        return self[3:8] == NormForm(self.eps)[3:8]


def _released_form(gemma: bool) -> NormForm:
    """Pickles from earlier releases have only this flag."""
    return NormForm("eps", offset=1.0) if gemma else NormForm("variance_epsilon", promotes=True)


def _eps(norm: Any, form: NormForm, x: Tensor) -> float:
    eps: float | None = getattr(norm, form.eps) if isinstance(form.eps, str) else form.eps
    # As torch's RMSNorm reads None.
    return torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps if eps is None else eps


def _for_float8(norm: Any, form: NormForm, x: Tensor, residual: Tensor | None) -> Any:
    """The norm and the sum, from the kernel that also rounds for those layers. None where that does not run."""
    if not (form.float8 and is_learning(norm)) or torch.compiler.is_compiling():
        return None
    return float8_norm.lean(x, residual, norm.weight, _eps(norm, form, x), form.offset, otherwise=lambda *_: None)


def _normalised(norm: Any, form: NormForm, x: Tensor, gate: Tensor | None = None) -> Tensor:
    weight: Any = form.weight and getattr(norm, form.weight)
    if fused := _for_float8(norm, form, x, None):
        return _promoted(fused[0], weight) if form.promotes else fused[0]
    bias: Any = form.bias and getattr(norm, form.bias)
    scale = 1.0 + weight.float() if form.offset else weight
    if form.gate == "before" and gate is not None:
        x, gate = swiglu(gate.to(x.dtype), x), None
    rows = x if form.groups == 1 else x.unflatten(-1, (form.groups, -1))
    inside = scale is not None and scale.dim() == 1 and form.groups == 1
    affine = (scale, bias) if inside else (x.new_ones(rows.shape[-1]), None)
    if gate is None:
        y = _at_any_length(layer_norm if form.centred else rms_norm, rows, *affine, _eps(norm, form, x))
    else:
        y = _at_any_length(rms_norm_gated, rows, gate.reshape(rows.shape), *affine, form.gate, _eps(norm, form, x))
    if not inside and scale is not None:
        y = y.reshape(x.shape) * scale
        y = (y if bias is None else y + bias).to(x.dtype)
    y = y if form.groups == 1 else y.reshape(x.shape)
    return _promoted(y, weight) if form.promotes and weight is not None else y


def norm_forward(stock: Any, gemma: bool, form: NormForm | None = None) -> Forward:
    own = form or _released_form(gemma)
    names = tuple(inspect.signature(stock.forward).parameters)[1 : 2 + bool(own.gate)]
    # Under autocast torch's own norms return float32, and they return dense results.
    torchs = own.centred or issubclass(stock, nn.RMSNorm)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        inputs = (*args, *(kwargs[name] for name in names[len(args) :] if name in kwargs)) if kwargs else args
        if not 0 < len(args) + len(kwargs) == len(inputs) <= len(names):
            return stock.forward(self, *args, **kwargs)
        x = inputs[0]
        if torchs and x.dtype is not torch.float32 and torch.is_autocast_enabled(x.device.type):
            return stock.forward(self, *args, **kwargs)
        # Heads are often normalised after a transpose, and kernels would copy that view.
        if x.dim() == 4 and x.stride(1) < x.stride(2) and own.is_plain and not torchs and self.weight.dim() == 1:
            return _normalised(self, own, x.transpose(1, 2)).transpose(1, 2)
        return _normalised(self, own, *inputs)

    return forward


def plain_form(norm: Any) -> NormForm | None:
    """If it is a patched RMS norm whose work may be done without calling it."""
    made = own_recipe(norm)
    if made[:1] != (norm_forward,) or not is_plain(norm):
        return None
    form: NormForm = made[2] if len(made) > 2 else _released_form(made[1])
    return form if form.is_plain and type(norm.weight) in (nn.Parameter, Tensor) and norm.weight.dim() == 1 else None


def norm_settings(norm: Any) -> tuple[float, float] | None:
    """The eps and the weight's offset of such a norm."""
    return (_eps(norm, form, norm.weight), form.offset) if (form := plain_form(norm)) else None


def relay_for(base: Any) -> Relay | None:
    """None if anything may come between two layers, as sharding, offloading, checkpoints and hooks do."""
    if torch.compiler.is_compiling() or all_modules_have_hooks():
        return None
    for layer in (layers := layers_of(base)):
        if own_recipe(layer)[:1] != (layer_forward,) or not is_plain(layer) or layer._compiled_call_impl:
            return None
        if layer.gradient_checkpointing and layer.training:
            return None
    return Relay({layer: following.input_layernorm for layer, following in itertools.pairwise(layers)})


def fused_norm_name(gemma: bool) -> str:
    return "pre_feedforward_layernorm" if gemma else "post_attention_layernorm"


def layer_forward(
    stock: Any,
    gemma: bool,
    phi: bool,
    norm_class: type[Any],
    form: NormForm | None = None,
    for_mixer: tuple[tuple[str, str], ...] | None = None,
) -> Forward:
    """With a mixer in place of attention, `for_mixer` pairs each of its arguments with the layer's own."""
    original, own = stock.forward, form or _released_form(gemma)
    # The layer hands every other argument to its attention, under names that vary between releases.
    parameters = list(inspect.signature(original).parameters.values())[2:]
    names = tuple(p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD)
    defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
    norm_name = fused_norm_name(gemma)
    # A layer that may be asked for its attention's weights returns a tuple.
    in_tuple = WEIGHTS in names

    def add_and_norm(branch: Tensor, residual: Tensor, norm: Any, form: NormForm) -> Any:
        weight, eps = norm.weight, _eps(norm, form, residual)
        fused = _for_float8(norm, form, branch, residual)
        normed, residual = fused or _at_any_length(add_rms_norm, branch, residual, weight, eps, form.offset)
        return _promoted(normed, weight) if form.promotes else normed, residual

    def mixed(self: Any, normed: Tensor, passed: dict[str, Any]) -> Any:
        if for_mixer is not None:
            others = {name: value for name, value in passed.items() if name not in names}
            return getattr(self, MIXER)(hidden_states=normed, **{its: passed[our] for its, our in for_mixer}, **others)
        if _LOCAL in passed:
            local, whole = passed.pop(_LOCAL), passed.pop("position_embeddings_global")
            passed["position_embeddings"] = local if self.self_attn.is_sliding else whole
        return self.self_attn(hidden_states=normed, **passed)[0]

    def forward(self: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        norm, relay = getattr(self, norm_name), kwargs.pop(RELAY, None)
        if not (isinstance(norm, norm_class) and is_plain(norm)):
            return original(self, hidden_states, *args, **kwargs)
        passed = {**defaults, **by_name(names, args), **kwargs}
        if in_tuple and passed[WEIGHTS]:
            return original(self, hidden_states, *args, **kwargs)
        if "past_key_values" in passed and "cache" in defaults:
            passed["cache"] = passed.pop("past_key_values")
        normed = relay and relay.collect(self.input_layernorm, hidden_states)
        normed = self.input_layernorm(hidden_states) if normed is None else normed
        branch = mixed(self, normed, passed)
        branch = self.post_attention_layernorm(branch) if gemma else self.resid_attn_dropout(branch) if phi else branch
        normed, residual = add_and_norm(branch, hidden_states, norm, own)
        branch = self.mlp(normed)
        branch = branch[0] if isinstance(branch, tuple) else branch
        branch = self.post_feedforward_layernorm(branch) if gemma else self.resid_mlp_dropout(branch) if phi else branch
        following = relay and relay.norm_after.get(self)
        if following is None or not (its := plain_form(following)) or following.weight.device != residual.device:
            hidden_states = residual + branch
        else:
            normed, hidden_states = add_and_norm(branch, residual, following, its)
            relay.leave(following, hidden_states, normed)
        return (hidden_states,) if in_tuple else hidden_states

    return forward
