"""Runs a model's or a trainer's steps so that their calls can be traced, and leaves no mark on either."""

import contextlib
import copy
import random
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.nn import Module
from torch.utils.data import IterableDataset

from popcorn import ArgumentError
from popcorn.hf import trainers


def with_batch(model: Module, batch: Any) -> None:
    """`batch` has the arguments of the model's call: by name, in a tuple, or the only one."""
    device = next((each.device for each in model.parameters()), None)

    def placed(value: Any) -> Any:
        return value.to(device) if isinstance(value, torch.Tensor) and device else value

    named = {name: placed(value) for name, value in batch.items()} if isinstance(batch, Mapping) else {}
    given = () if isinstance(batch, Mapping) else batch if isinstance(batch, tuple | list) else (batch,)
    _both_modes(model, *[lambda: model(*map(placed, given), **named)] * 2)


def with_trainer(trainer: Any) -> None:
    """On the first batch of each of its datasets."""
    model, evaluated = trainer.model, trainer.eval_dataset
    evaluated = next(iter(evaluated.values()), None) if isinstance(evaluated, dict) else evaluated
    if trainer.train_dataset is None and evaluated is None:
        raise ArgumentError("tune: the trainer has no dataset: use popcorn.tune(model, batch)")
    if any(map(_may_run_once, (trainer.train_dataset, evaluated))):
        raise ArgumentError("tune: reading from this IterableDataset might use it up: use popcorn.tune(model, batch)")
    if (device := next(model.parameters()).device).type != trainer.args.device.type:
        raise ArgumentError(f"tune: the model is on {device}, but trains on {trainer.args.device}: move it there first")

    def step(loader: Callable[[], Any]) -> Callable[[], None]:
        def run() -> None:
            batch = _first_batch(loader())
            with trainer.accelerator.autocast(), trainer.compute_loss_context_manager():
                trainer.compute_loss(model, trainer._prepare_inputs(batch))

        return run

    def for_evaluation() -> Any:
        return trainer.get_eval_dataloader(evaluated)

    training = trainer.get_train_dataloader if trainer.train_dataset is not None else for_evaluation
    trainers.meet(trainer)
    with _on_copied_state(trainer):
        _both_modes(model, step(training), step(training if evaluated is None else for_evaluation))


def _both_modes(model: Module, train: Callable[[], Any], evaluate: Callable[[], Any]) -> None:
    """A forward shows which gradients a call is asked for, so no backward runs and nothing is kept for one."""
    with _model_kept(model), _random_state_kept():
        model.train()
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, _never_needed):
            train()
        model.eval()
        with torch.no_grad():
            evaluate()


def _never_needed(nothing: None) -> torch.Tensor:
    raise ArgumentError("tune: this forward runs a backward of its own: pass a function that runs your step")


def _may_run_once(dataset: Any) -> bool:
    """The `datasets` library's streams start again for each reader."""
    return isinstance(dataset, IterableDataset) and not type(dataset).__module__.startswith("datasets.")


def _first_batch(loader: Any) -> Any:
    try:
        return next(iter(loader))
    except StopIteration:
        raise ArgumentError("tune: the trainer's dataset has no batch") from None
    finally:
        # accelerate counts a loader as running until it has given its last batch.
        if loader in getattr(getattr(loader, "gradient_state", None), "dataloader_references", ()):
            loader.end()


@contextlib.contextmanager
def _model_kept(model: Module) -> Iterator[None]:
    """Its modes and its buffers, such as running means."""
    before = [(module, module.training, dict(module._buffers)) for module in model.modules()]
    for module, _, buffers in before:
        module._buffers.update({name: each.clone() for name, each in buffers.items() if each is not None})
    try:
        yield
    finally:
        for module, training, buffers in before:
            module.training = training
            module._buffers.update(buffers)


@contextlib.contextmanager
def _random_state_kept() -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else []):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


@contextlib.contextmanager
def _on_copied_state(trainer: Any) -> Iterator[None]:
    """TRL's trainers count tokens, gather metrics and keep samples as they compute a loss."""
    before = dict(vars(trainer))
    vars(trainer).update({name: _new_containers(value) for name, value in before.items()})
    trainer.state = copy.deepcopy(trainer.state)
    # The training loop sets it, and losses divide by it.
    trainer.current_gradient_accumulation_steps = trainer.args.gradient_accumulation_steps
    try:
        yield
    finally:
        vars(trainer).clear()
        vars(trainer).update(before)


def _new_containers(value: Any, depth: int = 3) -> Any:
    """Metrics lie three deep. A dataset that is a list is not walked."""
    if not (depth and isinstance(value, dict | list | deque)):
        return value
    new = copy.copy(value)
    if isinstance(new, dict):
        new.update({name: _new_containers(each, depth - 1) for name, each in new.items()})
    return new
