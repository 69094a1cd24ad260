"""Joins a patched model to the trainer that runs it: its reference model, its loss and its metrics."""

import copy
import functools
import inspect
import sys
import types
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn import Module

import popcorn
from popcorn.hf import requests, swap, trl_head, trl_logits
from popcorn.hf.report import PatchReport, UnsupportedModelError
from popcorn.hf.routes import head_route
from popcorn.hf.scoring import OPTIONS, is_direct
from popcorn.notices import warn_once

_LOSSES = ("linear_cross_entropy", "cross_entropy")
_BATCHES = ("attn_varlen", "unpad", "skip_unlabelled")


@dataclass
class _Link:
    """`report` is the one that the caller of `patch` holds, and `alone` what it says of the model with no trainer.

    `methods` has what the trainer itself held under each name that was set on it, if anything.
    """

    report: PatchReport
    alone: PatchReport
    trainer: Callable[[], Any] = lambda: None
    methods: dict[str, Any] = field(default_factory=dict)
    patched_reference: bool = False


_LINKS: weakref.WeakKeyDictionary[Module, _Link] = weakref.WeakKeyDictionary()


def is_trainer(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("transformers.trainer"), "Trainer", ()))


def patch_trainer(trainer: Any, options: dict[str, Any]) -> PatchReport:
    report = popcorn.patch(trainer.model, **options)
    if isinstance(reference := getattr(trainer, "ref_model", None), Module):
        popcorn.unpatch(reference)
    if (head := requests.patched_head(trainer.model)) is not None:
        _join(head, trainer)
    else:
        _patch_reference(trainer, options, report)
        report.left["linear_logprobs"] = {type(trainer).__name__: "the model's head is not patched"}
    return report


def unpatch_trainer(trainer: Any) -> None:
    for model in (trainer.model, getattr(trainer, "ref_model", None)):
        if isinstance(model, Module):
            popcorn.unpatch(model)


def remember(model: Module, options: dict[str, Any], report: PatchReport) -> None:
    """A trainer that comes later patches its reference model alike, and corrects the report."""
    for module in model.modules():
        if swap.is_swapped(module) and type(module).train is WATCHED["train"]:
            vars(module)[OPTIONS], _LINKS[module] = options, _Link(report, copy.deepcopy(report))
            if trl_head.trls_forward(module):
                _withdraw(report, _LOSSES, "TRL has given the model its own way to the loss")


def forget(module: Module) -> None:
    if OPTIONS in vars(module):
        _part(module)
        del vars(module)[OPTIONS]
        _LINKS.pop(module, None)


def _watched(name: str, *callers: str) -> Callable[..., Any]:
    """A trainer never names itself to its model, so the model looks for one among its callers."""

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        frame = None if torch.compiler.is_compiling() or OPTIONS not in vars(self) else inspect.currentframe()
        while frame is not None:
            if frame.f_code.co_name in callers and is_trainer(trainer := frame.f_locals.get("self")):
                _meet(self, trainer)
                break
            frame = frame.f_back
        return getattr(self._popcorn_base, name)(self, *args, **kwargs)

    return method


# TRL's trainers tag their model once they have a reference model, and every trainer sets its mode before a step.
WATCHED = {
    "add_model_tags": _watched("add_model_tags", "__init__"),
    "train": _watched("train", "training_step", "evaluation_loop"),
}


def meet(trainer: Any) -> None:
    """What its first step would do."""
    if (head := requests.patched_head(trainer.model)) is not None and OPTIONS in vars(head):
        _meet(head, trainer)


def _meet(head: Any, trainer: Any) -> None:
    known = head in _LINKS and _LINKS[head].trainer() is trainer
    if known or requests.patched_head(getattr(trainer, "model", None)) is not head:
        return
    if (reason := _join(head, trainer)) and vars(head)[OPTIONS]["linear_logprobs"]:
        warn_once(UserWarning, f"the loss of {type(trainer).__name__} is not fused: {reason}")


def _join(head: Any, trainer: Any) -> str | None:
    """Returns the reason, if the trainer then uses neither of the fused losses."""
    _part(head)
    options, name = vars(head)[OPTIONS], type(trainer).__name__
    # A copy of a patched model has no report.
    link = _LINKS.setdefault(head, _Link(PatchReport(name), PatchReport(name)))
    link.trainer, report = weakref.ref(trainer), link.report
    vars(report).update(vars(copy.deepcopy(link.alone)))
    link.patched_reference = _patch_reference(trainer, options, report)
    losses, reason = requests.own_losses(trainer), None
    reads_logits = any(map(requests.names_logits, losses))
    if any(kind.__module__.startswith("trl.") for kind in type(trainer).__mro__):
        reason = _serve_trl(head, trainer, link) if options["linear_logprobs"] else "switched off"
        if reason:
            report.left.setdefault("linear_logprobs", {})[name] = reason
            apart = trl_head.trls_forward(head) or trainer.label_smoother or trainer.compute_loss_func
            # SFT with no forward of TRL's takes the model's loss, and reads the logits for its metrics.
            unused = _LOSSES[:1] if reads_logits and not apart else _LOSSES
            _withdraw(report, (*unused, *_BATCHES), f"{name} has its own way to the loss")
        else:
            report.replaced.setdefault("linear_logprobs", []).append(name)
            _withdraw(report, _LOSSES, f"{name} goes through linear_logprobs")
    elif reads_logits and options["linear_cross_entropy"]:
        reason = f"{name}.compute_loss reads the logits"
        _withdraw(report, (_LOSSES[0], *_BATCHES), reason)
    if losses:
        current = trainer.compute_loss
        own = current.__func__ if inspect.ismethod(current) else lambda _, *args, **kwargs: current(*args, **kwargs)
        guard = requests.with_logits if reads_logits else requests.with_remedy
        if reads_logits or not all(each.__module__.startswith("trl.") for each in losses):
            _set(trainer, link, "compute_loss", functools.wraps(own)(guard(own)))
    return reason


def _serve_trl(head: Any, trainer: Any, link: _Link) -> str | None:
    """Returns the reason if it cannot."""
    split = getattr(getattr(trainer.accelerator, "parallelism_config", None), "non_data_parallel_size", 1) > 1
    if trainer.is_deepspeed_enabled or split:
        return "it runs under DeepSpeed, or tensor, context or sequence parallelism"
    own = trl_head.trls_forward(head)
    if reason := trl_logits.obstacle(trainer) if own is None else trl_head.obstacle(own):
        return reason
    if not is_direct(head):
        return "the model's forward does more than its layers and its head"
    if head_route(head.lm_head) != "fused":
        return "the model's lm_head is not a plain Linear"
    if own is None:
        for name, method in trl_logits.methods(trainer).items():
            _set(trainer, link, name, method)
        return None
    trl_head.install(head, own)
    reference = requests.patched_head(getattr(trainer, "ref_model", None))
    if reference is not None:
        trl_head.remove(reference)
        if (its_own := trl_head.trls_forward(reference)) and not trl_head.obstacle(its_own):
            trl_head.install(reference, its_own)
    return None


def _patch_reference(trainer: Any, options: dict[str, Any], report: PatchReport) -> bool:
    """The two must round alike, or their difference is noise where it should be 0. Returns whether it patched one."""
    reference = getattr(trainer, "ref_model", None)
    if not isinstance(reference, Module):
        return False
    fresh = not any(map(swap.is_swapped, reference.modules()))
    try:
        if fresh:
            popcorn.patch(reference, **options)
    except UnsupportedModelError as error:
        report.left["reference_model"] = {"ref_model": str(error).removeprefix("patch: ")}
        return False
    report.replaced["reference_model"] = ["ref_model"]
    return fresh


def _withdraw(report: PatchReport, switches: tuple[str, ...], reason: str) -> None:
    for switch in switches:
        if names := report.replaced.pop(switch, None):
            report.left.setdefault(switch, {}).update(dict.fromkeys(names, reason))


def _set(trainer: Any, link: _Link, name: str, function: Callable[..., Any]) -> None:
    link.methods.setdefault(name, vars(trainer).get(name))
    setattr(trainer, name, types.MethodType(function, trainer))


def _part(head: Any) -> None:
    """Undoes `_join`."""
    trl_head.remove(head)
    if (link := _LINKS.get(head)) is None:
        return
    trainer, _LINKS[head] = link.trainer(), _Link(link.report, link.alone)
    if trainer is None:
        return
    for name, earlier in link.methods.items():
        vars(trainer).pop(name, None)
        vars(trainer).update({name: earlier} if earlier else {})
    if link.patched_reference and isinstance(trainer.ref_model, Module):
        popcorn.unpatch(trainer.ref_model)
