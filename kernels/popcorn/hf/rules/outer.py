"""Recognises a model that builds the masks of the base model within it, and shows that on text they are the base's."""

import inspect
from typing import Any

import torch
from torch import Tensor

from popcorn.hf import mask, outer, swap
from popcorn.hf.layers import attentions_in, layers_of
from popcorn.hf.probe import observe
from popcorn.hf.rules.base import builds_masks, is_base
from popcorn.hf.rules.miniature import LAYER_RESULTS, Miniature


def form_of(module: Any) -> tuple[str] | str | None:
    """The variant of `outer_forward`."""
    if "config" not in vars(module) or is_base(module) or not builds_masks(module):
        return None
    bases = [name for name, child in module.named_children() if is_base(child)]
    if len(bases) != 1:
        return None
    # Where a mask would be plainly causal, the base builds none and goes by this flag.
    layers = layers_of(module.get_submodule(bases[0]))
    if not all(getattr(each, "is_causal", True) for layer in layers for each in attentions_in(layer)):
        return "its attention is not causal"
    for shape in LAYER_RESULTS:
        if (same := _hands_on_the_same(Miniature(module, lambda *_: None, None, shape), bases[0])) is not None:
            return (bases[0],) if same else "its masks are not those of its text's layers"
    return "a small copy of the model does not run on a CPU"


def _hands_on_the_same(small: Miniature, child: str) -> bool | None:
    """Whether each layer is given the same tensors either way. None if the copy does not run."""
    copy, stock, base = small.copy, swap.stock_class(small.copy), small.copy.get_submodule(child)
    # Its masks are never left out.
    base.config._attn_implementation_internal = "eager"
    swap.swap(base, swap.stock_class(base), mask.base_forward, False)
    arguments: list[Any] = []
    for layer in layers_of(base):
        layer.register_forward_pre_hook(lambda _, *given: arguments.append(given), with_kwargs=True)

    def handed(forward: Any, given: dict[str, Any]) -> list[Tensor] | None:
        arguments.clear()
        return observe(lambda: (forward(copy, **given)[0], arguments), ())

    ids, real, _ = small.batch(7, 6, -5)
    marks = {name: torch.zeros_like(ids) for name in outer.MARKS if name in inspect.signature(stock.forward).parameters}
    layouts: list[dict[str, Any]] = [
        {},
        {"attention_mask": real},
        {"position_ids": torch.tensor([[0, 1, 2, 3, 4, 0, 1]])},
    ]
    calls = [{"input_ids": ids, "use_cache": False} | each | more for each in layouts for more in (marks, {})]
    truths = [(given, truth) for given in calls if (truth := handed(stock.forward, given))]
    ours = outer.outer_forward(stock, child)
    return all(_equal(handed(ours, given), truth) for given, truth in truths) if len(truths) >= len(layouts) else None


def _equal(found: list[Tensor] | None, expected: list[Tensor]) -> bool:
    return found is not None and len(found) == len(expected) and all(map(torch.equal, found, expected))
