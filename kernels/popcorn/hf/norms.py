"""The forwards of a norm, and of a decoder layer that fuses its residual add into a norm."""

import inspect
from typing import Any

import torch
from torch import Tensor

from popcorn.hf.swap import Forward, is_plain
from popcorn.kernels import add_rms_norm, rms_norm


def _promoted(y: Tensor, weight: Tensor) -> Tensor:
    return y if y.dtype is weight.dtype else y.to(torch.promote_types(y.dtype, weight.dtype))


def norm_forward(stock: Any, gemma: bool) -> Forward:
    def llama_forward(self: Any, hidden_states: Tensor) -> Tensor:
        weight = self.weight
        return _promoted(rms_norm(hidden_states, weight, None, self.variance_epsilon), weight)

    def gemma_forward(self: Any, x: Tensor) -> Any:
        scale = 1.0 + self.weight.float()
        # Gemma 3 normalises heads after a transpose, and kernels would copy that view.
        if x.dim() == 4 and not x.is_contiguous():
            return rms_norm(x.transpose(1, 2), scale, None, self.eps).transpose(1, 2)
        return rms_norm(x, scale, None, self.eps)

    return gemma_forward if gemma else llama_forward


def fused_norm_name(gemma: bool) -> str:
    return "pre_feedforward_layernorm" if gemma else "post_attention_layernorm"


def layer_forward(stock: Any, gemma: bool, phi: bool, norm_class: type[Any]) -> Forward:
    original = stock.forward
    # The layer hands every other argument to its attention, under names that vary between releases.
    parameters = list(inspect.signature(original).parameters.values())[2:]
    names = tuple(p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD)
    defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
    norm_name = fused_norm_name(gemma)

    def forward(self: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        norm = getattr(self, norm_name)
        if not (isinstance(norm, norm_class) and is_plain(norm)):
            return original(self, hidden_states, *args, **kwargs)
        passed = {**defaults, **dict(zip(names, args, strict=False)), **kwargs}
        if "past_key_values" in passed and "cache" in defaults:
            passed["cache"] = passed.pop("past_key_values")
        branch = self.self_attn(hidden_states=self.input_layernorm(hidden_states), **passed)[0]
        if gemma:
            normed, residual = add_rms_norm(
                self.post_attention_layernorm(branch), hidden_states, norm.weight, norm.eps, 1.0
            )
            return residual + self.post_feedforward_layernorm(self.mlp(normed))
        branch = self.resid_attn_dropout(branch) if phi else branch
        normed, residual = add_rms_norm(branch, hidden_states, norm.weight, norm.variance_epsilon)
        branch = self.mlp(_promoted(normed, norm.weight))
        return residual + (self.resid_mlp_dropout(branch) if phi else branch)

    return forward
