"""The forwards of a norm, and of a decoder layer that fuses its residual adds into norms."""

import inspect
import itertools
from typing import Any

import torch
from torch import Tensor, nn

from popcorn.call.op import Op
from popcorn.hf.relay import RELAY, Relay
from popcorn.hf.swap import Forward, all_modules_have_hooks, is_plain, own_recipe
from popcorn.kernels import add_rms_norm, rms_norm


def _promoted(y: Tensor, weight: Tensor) -> Tensor:
    return y if y.dtype is weight.dtype else y.to(torch.promote_types(y.dtype, weight.dtype))


def _at_any_length(op: Op, x: Tensor, *rest: Any) -> Any:
    """In training, a kernel and torch's norm tie near usual lengths. Choosing by length would compile in mid-run."""
    if torch.is_grad_enabled() and type(x) is Tensor and not torch.compiler.is_compiling():
        return op.lean(x, *rest, otherwise=op.reference)
    return op(x, *rest)


def norm_forward(stock: Any, gemma: bool) -> Forward:
    def llama_forward(self: Any, hidden_states: Tensor) -> Tensor:
        weight = self.weight
        return _promoted(_at_any_length(rms_norm, hidden_states, weight, None, self.variance_epsilon), weight)

    def gemma_forward(self: Any, x: Tensor) -> Any:
        scale = 1.0 + self.weight.float()
        # Gemma 3 normalises heads after a transpose, and kernels would copy that view.
        if x.dim() == 4 and not x.is_contiguous():
            return _at_any_length(rms_norm, x.transpose(1, 2), scale, None, self.eps).transpose(1, 2)
        return _at_any_length(rms_norm, x, scale, None, self.eps)

    return gemma_forward if gemma else llama_forward


def norm_settings(norm: Any) -> tuple[float, float] | None:
    """Its eps and the offset of its weight, if it is a patched norm whose work may be done without calling it."""
    made = own_recipe(norm)
    if made[:1] != (norm_forward,) or not is_plain(norm) or type(norm.weight) not in (nn.Parameter, Tensor):
        return None
    return (norm.eps, 1.0) if made[1] else (norm.variance_epsilon, 0.0)


def relay_for(base: Any) -> Relay | None:
    """None if anything may come between two layers, as sharding, offloading, checkpoints and hooks do."""
    if torch.compiler.is_compiling() or all_modules_have_hooks():
        return None
    for layer in base.layers:
        if own_recipe(layer)[:1] != (layer_forward,) or not is_plain(layer) or layer._compiled_call_impl:
            return None
        if layer.gradient_checkpointing and layer.training:
            return None
    return Relay({layer: following.input_layernorm for layer, following in itertools.pairwise(base.layers)})


def fused_norm_name(gemma: bool) -> str:
    return "pre_feedforward_layernorm" if gemma else "post_attention_layernorm"


def layer_forward(stock: Any, gemma: bool, phi: bool, norm_class: type[Any]) -> Forward:
    original = stock.forward
    # The layer hands every other argument to its attention, under names that vary between releases.
    parameters = list(inspect.signature(original).parameters.values())[2:]
    names = tuple(p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD)
    defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
    norm_name = fused_norm_name(gemma)

    def add_and_norm(branch: Tensor, residual: Tensor, norm: Any) -> Any:
        if gemma:
            return _at_any_length(add_rms_norm, branch, residual, norm.weight, norm.eps, 1.0)
        normed, residual = _at_any_length(add_rms_norm, branch, residual, norm.weight, norm.variance_epsilon)
        return _promoted(normed, norm.weight), residual

    def forward(self: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        norm, relay = getattr(self, norm_name), kwargs.pop(RELAY, None)
        if not (isinstance(norm, norm_class) and is_plain(norm)):
            return original(self, hidden_states, *args, **kwargs)
        passed = {**defaults, **dict(zip(names, args, strict=False)), **kwargs}
        if "past_key_values" in passed and "cache" in defaults:
            passed["cache"] = passed.pop("past_key_values")
        normed = relay and relay.collect(self.input_layernorm, hidden_states)
        normed = self.input_layernorm(hidden_states) if normed is None else normed
        branch = self.self_attn(hidden_states=normed, **passed)[0]
        if gemma:
            normed, residual = add_and_norm(self.post_attention_layernorm(branch), hidden_states, norm)
            branch = self.post_feedforward_layernorm(self.mlp(normed))
        else:
            normed, residual = add_and_norm(self.resid_attn_dropout(branch) if phi else branch, hidden_states, norm)
            branch = self.resid_mlp_dropout(self.mlp(normed)) if phi else self.mlp(normed)
        following = relay and relay.norm_after.get(self)
        if following is None or not norm_settings(following) or following.weight.device != residual.device:
            return residual + branch
        normed, hidden_states = add_and_norm(branch, residual, following)
        relay.leave(following, hidden_states, normed)
        return hidden_states

    return forward
