"""Lets a trainer ask its patched models for more than the loss, for the length of one of its methods."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from torch.nn import Module

from popcorn import PopcornError
from popcorn.hf.scoring import OPTIONS, REQUEST

_REMEDY = (
    "a patched model returns logits=None from a training call with labels, and {}.compute_loss may have needed them. "
    "Call the model with skip_logits=False, or patch it with linear_cross_entropy=False"
)


def patched_head(model: Any) -> Any:
    """The causal language model within a model, if it is patched."""
    modules = model.modules() if isinstance(model, Module) else ()
    return next((module for module in modules if OPTIONS in vars(module)), None)


@contextlib.contextmanager
def asking(trainer: Any, request: Callable[..., Any]) -> Iterator[None]:
    models = (trainer.model, getattr(trainer, "ref_model", None))
    before = {head: vars(head).get(REQUEST) for head in map(patched_head, models) if head is not None}
    for head in before:
        vars(head)[REQUEST] = request
    try:
        yield
    finally:
        for head, earlier in before.items():
            del vars(head)[REQUEST]
            vars(head).update({REQUEST: earlier} if earlier else {})


def own_losses(trainer: Any) -> list[Any]:
    """Each `compute_loss` that stands before transformers' own."""
    homes = [trainer, *(kind for kind in type(trainer).__mro__ if not kind.__module__.startswith("transformers."))]
    return [vars(each)["compute_loss"] for each in homes if "compute_loss" in vars(each)]


def names_logits(function: Any) -> bool:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code is not None and "logits" in (*code.co_names, *code.co_consts)


def with_logits(compute_loss: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        with asking(self, _only_logits):
            return compute_loss(self, *args, **kwargs)

    return method


def _only_logits(model: Any, given: dict[str, Any]) -> None:
    return None


def with_remedy(compute_loss: Callable[..., Any]) -> Callable[..., Any]:
    """For one that may read logits somewhere that does not show."""

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return compute_loss(self, *args, **kwargs)
        except (TypeError, AttributeError, LookupError) as error:
            if not any(sign in str(error) for sign in ("NoneType", "'logits'", "tuple index")):
                raise
            raise PopcornError(f"{type(error).__name__}: {error}: {_REMEDY.format(type(self).__name__)}") from error

    return method
