"""Runs a language model's own forward, with a head whose logits are not built.

So whatever else that forward does still happens: images, a scale on the logits, a router's auxiliary loss.
"""

import inspect
from typing import Any

import torch
from torch import Tensor

from popcorn import ArgumentError
from popcorn.hf.batch import Batch, Order, shifted, tokens_of
from popcorn.hf.deferred import Deferred
from popcorn.hf.rebind import names_in
from popcorn.hf.replica import unwrapped
from popcorn.hf.routes import head_route
from popcorn.hf.scoring import REQUEST
from popcorn.hf.stand_in import stand_in
from popcorn.hf.swap import Forward, by_name, is_plain
from popcorn.hf.tokenwise import is_tokenwise
from popcorn.hf.trainers import WATCHED


def own_forward(stock: Any, path: str, base: str | None, varlen: bool, unpad: bool, labelled: bool) -> Forward:
    """`path` leads to the head and `base` to the text's layers. The rest are the switches."""
    from transformers.loss.loss_utils import ForCausalLMLoss

    original, steps = stock.forward, path.split(".")
    parameters = list(inspect.signature(original).parameters.values())[1:]
    names = tuple(p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD)
    # Of a model that has no use for it, transformers would warn.
    asks_for_loss = "loss_function" in names_in(original)

    def forward(self: Any, *args: Any, skip_logits: bool | None = None, **kwargs: Any) -> Any:
        given = {**by_name(names, args), **kwargs}
        labels, keep = given.get("labels"), given.get("logits_to_keep", 0)
        possible = labels is not None and isinstance(keep, int) and keep == 0 and not has_own_loss(self)
        if skip_logits and not possible:
            raise ArgumentError("skip_logits=True needs labels, the stock loss function and no logits_to_keep")
        wanted = (self.training and getattr(self, REQUEST, None) is None) if skip_logits is None else skip_logits
        # A model around this one may already stand in for the head.
        if not (possible and wanted) or torch.compiler.is_compiling() or steps[0] in vars(self):
            return original(self, *args, **kwargs)
        *between, head = (self.get_submodule(".".join(steps[: at + 1])) for at in range(len(steps)))
        route = head_route(head)
        if route == "logits" or not all(is_plain(each) and each is unwrapped(each) for each in between):
            return original(self, *args, **kwargs)
        order, tokens = None, tokens_of(given)
        usual = given.get("shift_labels") is None and "ignore_index" not in given and is_tokenwise(head)
        if usual and tokens is not None and type(labels) is Tensor and labels.shape == tokens.shape[:2]:
            layers = None if base is None or not varlen else self.get_submodule(base)
            order = Order(layers, shifted(labels).to(tokens.device), unpad)

        def deferring(hidden: Tensor) -> Deferred:
            return Deferred(head, route, hidden, unwrapped(head).out_features)

        def loss(logits: Any, labels: Any, vocab_size: int, *rest: Any, **options: Any) -> Any:
            same = type(logits) is Deferred and not logits.built and labels is given["labels"]
            if order and labelled and same and logits.shape[:2] == labels.shape and tokens is not None:
                batch = order.batch or Batch(None, {}, tokens, order.targets, False, False)
                hidden, options["shift_labels"] = batch.for_head(logits.hidden, True)
                logits = Deferred(**vars(logits) | {"hidden": hidden})
            return ForCausalLMLoss(logits, labels, vocab_size, *rest, **options)

        copy = _with_head(self, steps, deferring)
        if asks_for_loss and self.loss_function is ForCausalLMLoss:
            vars(copy)["_loss_function"] = loss
        before = dict(vars(copy))
        with Order.placed(order):
            result = original(copy, *args, **kwargs)
        vars(self).update({name: value for name, value in vars(copy).items() if before.get(name) is not value})
        return _without_deferred(result)

    vars(forward)["other_methods"] = WATCHED
    return forward


def has_own_loss(model: Any) -> bool:
    from transformers.loss.loss_utils import ForCausalLMLoss

    return vars(model).get("_loss_function", ForCausalLMLoss) is not ForCausalLMLoss


def _with_head(module: Any, steps: list[str], function: Any) -> Any:
    first, *rest = steps
    if not rest:
        return stand_in(module, {first: function})
    return stand_in(module, {first: _with_head(getattr(module, first), rest, function)})


def _without_deferred(result: Any) -> Any:
    """Logits that had to be built are returned."""

    def settled(value: Any) -> Any:
        return (value.build() if value.built else None) if type(value) is Deferred else value

    if isinstance(result, tuple):
        return tuple(each for each in map(settled, result) if each is not None)
    return type(result)(**{name: settled(value) for name, value in result.items()})
