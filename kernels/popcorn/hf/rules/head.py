"""Recognises a language model's head, and finds how its logits reach the loss."""

import inspect
from typing import Any, NamedTuple

from popcorn.hf import head, mask, own_head, swap
from popcorn.hf.batch import UNDERSTOOD
from popcorn.hf.layers import layers_of
from popcorn.hf.outer import MARKS
from popcorn.hf.replica import is_linear
from popcorn.hf.rules.base import is_base
from popcorn.hf.rules.miniature import LAYER_RESULTS, Miniature, Prepare

# Larger logits show a soft cap.
_LOUDER = 20
_TEXT_ONLY = UNDERSTOOD | {
    *("self", "labels", "logits_to_keep", "kwargs", "cache", "past_key_values", "cache_position", "use_cache"),
    *("output_router_logits", "output_attentions", "output_hidden_states", "return_dict"),
}


class HeadForm(NamedTuple):
    """`path` leads to the head, and `base` to the text's layers if the loss allows leaving out their padding.

    `output` is the result's class, if the forward is no more than those layers, `lm_head`, a soft cap and the loss.
    """

    path: str
    base: str | None = None
    output: type[Any] | None = None
    capped: bool = False


def path_of(model: Any) -> str | None:
    takes = inspect.signature(swap.stock_class(model).forward).parameters
    if not (hasattr(type(model), "get_output_embeddings") and {"input_ids", "labels"} <= takes.keys()):
        return None
    try:
        linear = model.get_output_embeddings()
    except (AttributeError, NotImplementedError):
        return None
    return next((name for name, module in model.named_modules() if module is linear and is_linear(module)), None)


def form_of(model: Any, prepare: Prepare) -> HeadForm | str | None:
    if (path := path_of(model)) is None:
        return None
    bases = {name: module for name, module in model.named_modules() if is_base(module)}
    layers = [layers_of(base) for base in bases.values()]
    # The layers have no say in the loss, so they are left out if they can be.
    for options in (*((None, shape) for shape in LAYER_RESULTS), *((each,) for each in layers[:1])):
        small = Miniature(model, prepare, *options)
        if not (small.kept and small.is_too_large()) and (form := _try(small, path, bases)):
            return form
    return "a small copy of the model does not run on a CPU"


def _try(small: Miniature, path: str, bases: dict[str, Any]) -> HeadForm | str | None:
    copy, stock = small.copy, swap.stock_class(small.copy)
    path = _without_wrappers(path)
    copy.get_submodule(path).weight.data *= _LOUDER
    ids, real, labels = small.batch(7, 6, -5)
    given = {"input_ids": ids, "attention_mask": real, "labels": labels, "num_items_in_batch": 11, "return_dict": True}
    given["use_cache"], outputs = False, []

    def loss() -> Any:
        outputs.append(copy(**given))
        return outputs[-1].loss

    if not (truth := small.observe(loss)) and MARKS[0] in inspect.signature(stock.forward).parameters:
        # Some releases refuse to train until they are told which tokens are text.
        given[MARKS[0]] = ids * 0
        truth = small.observe(loss)
    if not truth or len(truth) != 2:
        return None
    output = outputs[-1]

    def repeats(maker: swap.Maker, *variant: Any) -> bool:
        swap.restore(copy)
        swap.swap(copy, stock, maker, *variant)
        return small.repeats(loss, truth) and outputs[-1].keys() == output.keys() - {"logits"}

    if path == "lm_head" and "model" in bases and inspect.signature(stock.forward).parameters.keys() <= _TEXT_ONLY:
        capped = hasattr(copy.config, "final_logit_softcapping")
        if repeats(head.causal_forward, capped, True, True, False, False, False, type(output)):
            return HeadForm(path, "model", type(output), capped)
    if len(bases) == 1 and not small.kept:
        name = _without_wrappers(next(iter(bases)))
        base = copy.get_submodule(name)
        swap.swap(base, swap.stock_class(base), mask.base_forward, False, False, True, False)
        if repeats(own_head.own_forward, path, name, True, True, True):
            return HeadForm(path, name)
    return HeadForm(path) if repeats(own_head.own_forward, path, None, False, False, True) else "it needs its logits"


def _without_wrappers(path: str) -> str:
    return ".".join(name for name in path.split(".") if not name.startswith("_"))
