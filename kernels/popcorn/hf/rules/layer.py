"""Recognises the decoder layers whose residual adds can be fused into their norms."""

import inspect
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_structure

from popcorn.hf.norms import NormForm, fused_norm_name, layer_forward
from popcorn.hf.probe import agree, rows
from popcorn.hf.rebind import names_in
from popcorn.hf.replica import Replicator, settings_of, shapes_of, unwrapped
from popcorn.hf.rules import norm
from popcorn.hf.rules.answers import ask
from popcorn.hf.swap import stock_class

_ANOTHER_WAY = "its residual adds are laid out another way"
_WIDTH = 24


class _Attention(nn.Module):
    """Keeps what it is called with, by the names that the real one has."""

    def __init__(self, real: Any) -> None:
        super().__init__()
        vars(self).update(settings_of(real))
        self.signature = inspect.signature(stock_class(real).forward)
        self.calls: list[dict[str, Any]] = []

    def forward(self, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
        bound = self.signature.bind(self, *args, **kwargs)
        given = {**bound.arguments, **bound.kwargs}
        self.calls.append({name: value for name, value in given.items() if type(value) is str and name != "use_cache"})
        return given["hidden_states"].flip(-1).sin(), None


def form_of(layer: Any) -> tuple[bool, bool, type[Any], NormForm] | str | None:
    """The variant of `layer_forward`."""
    children, stock = layer._modules, stock_class(layer)
    if not all(children.get(name) for name in ("self_attn", "mlp", "input_layernorm", "post_attention_layernorm")):
        return None
    gemma, phi = "pre_feedforward_layernorm" in children, "resid_attn_dropout" in children
    fused = children[fused_norm_name(gemma)]
    form = ask(norm.form_of, fused)
    if not (isinstance(form, NormForm) and form.is_plain and len(shape := shapes_of(fused)["weight"]) == 1):
        return "its norm is not a plain RMS norm"
    # The MLP here returns a tensor, and the real one may not.
    if "isinstance" in names_in(stock.forward):
        return _ANOTHER_WAY
    attention = _Attention(real := unwrapped(layer.self_attn))
    others = {real: attention, unwrapped(layer.mlp): nn.Softsign()}
    copy, x = Replicator(sizes={shape[0]: _WIDTH}, instead=others.get)(layer), rows(2, _WIDTH)
    variant = gemma, phi, stock_class(fused), form
    parameters = list(inspect.signature(stock.forward).parameters.values())[2:]
    names = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    given = {name: name for name in (*names, "other") if name != "output_attentions"}
    ours, leaves = layer_forward(stock, *variant), [x, *copy.parameters()]
    shapes = []

    def result(forward: Any) -> Any:
        shapes.append(tree_structure(returned := forward(copy, x, **given)))
        return returned

    same = agree(lambda: result(ours), lambda: result(stock.forward), leaves) and shapes[0] == shapes[1]
    return variant if same and attention.calls[:1] == attention.calls[1:] else _ANOTHER_WAY
