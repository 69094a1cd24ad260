"""Recognises the decoder layers whose residual adds can be fused into their norms."""

import inspect
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_structure

from popcorn.hf.norms import MIXER, WEIGHTS, NormForm, fused_norm_name, layer_forward
from popcorn.hf.probe import alike, observe, rows
from popcorn.hf.rebind import names_in
from popcorn.hf.replica import Replicator, settings_of, shapes_of, unwrapped
from popcorn.hf.rules import norm
from popcorn.hf.rules.answers import ask
from popcorn.hf.swap import Forward, stock_class

_ANOTHER_WAY = "its residual adds are laid out another way"
_WIDTH = 24
_SIMPLE = (str, bool, int, float)


class _Attention(nn.Module):
    """Keeps what it is called with, by the names that the real one has. A mixer returns no weights."""

    def __init__(self, real: Any, is_mixer: bool) -> None:
        super().__init__()
        vars(self).update(settings_of(real))
        self._signature, self._is_mixer = inspect.signature(stock_class(real).forward), is_mixer
        self.given: dict[str, Any] = {}

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        bound = self._signature.bind(self, *args, **kwargs)
        given = {**bound.arguments, **bound.kwargs, "use_cache": None}
        self.given = {name: value for name, value in given.items() if type(value) in _SIMPLE and value}
        mixed = given["hidden_states"].flip(-1).sin()
        return mixed if self._is_mixer else (mixed, None)


class _Mlp(nn.Module):
    with_scores = False

    def forward(self, x: Tensor) -> Any:
        y = x / (1 + x.abs())
        return (y, x.cos()) if self.with_scores else y


def form_of(layer: Any) -> tuple[Any, ...] | str | None:
    """The variant of `layer_forward`."""
    children, stock = layer._modules, stock_class(layer)
    first = "self_attn" if children.get("self_attn") else MIXER
    if not all(children.get(name) for name in (first, "mlp", "input_layernorm", "post_attention_layernorm")):
        return None
    gemma, phi = "pre_feedforward_layernorm" in children, "resid_attn_dropout" in children
    fused = children[fused_norm_name(gemma)]
    form = ask(norm.form_of, fused)
    if not (isinstance(form, NormForm) and form.is_plain and len(shape := shapes_of(fused)["weight"]) == 1):
        return "its norm is not a plain RMS norm"
    if _asks_for_classes(stock.forward):
        return _ANOTHER_WAY
    attention, mlp = _Attention(real := unwrapped(children[first]), first == MIXER), _Mlp()
    others = {real: attention, unwrapped(layer.mlp): mlp}
    copy, x = Replicator(sizes={shape[0]: _WIDTH}, instead=others.get)(layer), rows(2, _WIDTH)
    parameters = list(inspect.signature(stock.forward).parameters.values())[2:]
    names = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    given = {name: name for name in (*names, "other") if name != WEIGHTS}

    def seen(forward: Forward, with_scores: bool) -> tuple[Any, Any, dict[str, Any]]:
        mlp.with_scores, returned = with_scores, []

        def call() -> Any:
            returned.append(forward(copy, x, **given))
            return returned

        return observe(call, [x, *copy.parameters()]), tree_structure(returned), attention.given

    # The real MLP may return a router's scores as well.
    truths = {each: truth for each in (False, True) if (truth := seen(stock.forward, each))[0]}
    variant: tuple[Any, ...] = gemma, phi, stock_class(fused), form
    if first == MIXER:
        variant += (tuple((name, value) for name, value in attention.given.items() if value in names),)
    trials = ((seen(layer_forward(stock, *variant), each), truth) for each, truth in truths.items())
    same = all(alike(found[0], truth[0]) and found[1:] == truth[1:] for found, truth in trials)
    return variant if truths and same else _ANOTHER_WAY


def _asks_for_classes(forward: Any) -> bool:
    """Other than whether a result is a tuple. What stands in for its modules here would answer otherwise."""
    names, namespace = names_in(forward), inspect.unwrap(forward).__globals__
    return "isinstance" in names and ("tuple" not in names or any(inspect.isclass(namespace.get(n)) for n in names))
