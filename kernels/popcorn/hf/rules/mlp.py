"""Recognises gated MLPs."""

import inspect
import itertools
from collections.abc import Iterator
from typing import Any

from popcorn.hf.mlp import GATES, MlpForm, mlp_forward
from popcorn.hf.probe import alike, observe, rows
from popcorn.hf.replica import is_linear, replica, settings_of, unwrapped
from popcorn.hf.swap import stock_class


def form_of(module: Any) -> tuple[str, MlpForm] | str | None:
    """With the op of its gate."""
    stock = stock_class(module)
    linears = {name: unwrapped(child) for name, child in module.named_children() if is_linear(child)}
    limits = [name for name, value in settings_of(module).items() if value and ("limit" in name or "cl" in name)]
    forms = [form._replace(limit=limit) for limit in (None, *limits) for form in _layouts(linears)]
    if not forms or len(inspect.signature(stock.forward).parameters) != 2:
        return None
    copy, x = replica(module), rows(2, linears[forms[0].gate].in_features)

    def seen(forward: Any, training: bool) -> Any:
        return observe(lambda: forward(copy.train(training), x), [x])

    truths = {training: seen(stock.forward, training) for training in (True, False)}
    for form, gate in itertools.product(forms, GATES):
        ours = mlp_forward(stock, gate, False, False, False, form)
        if all(alike(seen(ours, training), truth) for training, truth in truths.items()):
            return gate, form
    return "it is more than a gate of SiLU or the tanh GELU"


def _layouts(linears: dict[str, Any]) -> Iterator[MlpForm]:
    for *firsts, down in itertools.permutations(linears) if len(linears) in (2, 3) else ():
        widths = [linears[name].out_features for name in firsts]
        if widths == [linears[down].in_features] * 2 and len({linears[name].in_features for name in firsts}) == 1:
            yield MlpForm(firsts[0], firsts[1], down)
        elif widths == [2 * linears[down].in_features]:
            yield from (MlpForm(firsts[0], None, down, gate_last=last) for last in (False, True))
