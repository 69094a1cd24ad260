"""Shows that two functions compute the same, by running both on the CPU with no trace left in the program."""

import contextlib
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from popcorn.call.chooser import references_only

# Modules round to float32 inside, whatever they are given.
TOLERANCE = 1e-5
# A row of each size shows an epsilon, the usual range, and clamps.
MAGNITUDES = (1e-4, 1e-2, 1.0, 3.0, 30.0, 1e4)


@contextlib.contextmanager
def probing() -> Iterator[None]:
    """Within it ops run their references, nothing is said, and random numbers come from a seed of its own."""
    silenced = logging.root.manager.disable
    with contextlib.ExitStack() as stack:
        modes = torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False)
        for context in (*modes, torch.random.fork_rng([]), references_only(), warnings.catch_warnings(action="ignore")):
            stack.enter_context(context)
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        stack.callback(logging.disable, silenced)
        logging.disable(logging.WARNING)
        torch.default_generator.manual_seed(0)
        yield


def _drawn(shape: Sequence[int]) -> Tensor:
    """torch draws this dtype several times faster than any other."""
    return torch.randn(shape, dtype=torch.float32)


def rows(*shape: int) -> Tensor:
    """A float64 input whose first axis runs through `MAGNITUDES`."""
    sizes = torch.tensor(MAGNITUDES, dtype=torch.float64).view(-1, *[1] * len(shape))
    return (sizes * _drawn((len(MAGNITUDES), *shape))).requires_grad_()


def tensor(result: Any) -> Tensor:
    """`observe` would see no difference between a tensor and a tuple around it."""
    if not isinstance(result, Tensor):
        raise TypeError(f"expected a tensor, got {type(result).__name__}")
    return result


def observe(call: Callable[[], Any], leaves: Sequence[Tensor]) -> list[Tensor] | None:
    """The tensors that it returns, then the gradient of each of `leaves`. None if it raises."""
    try:
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(1)
            results = [each for each in tree_leaves(call()) if isinstance(each, Tensor)]
            smooth = [each for each in results if each.requires_grad]
            upstream = [_drawn(each.shape).to(each.dtype) for each in smooth]
        gradients = torch.autograd.grad(smooth, leaves, upstream, materialize_grads=True) if leaves else ()
    except Exception:
        return None
    return [each.detach() for each in (*results, *gradients)]


def alike(found: list[Tensor] | None, expected: list[Tensor] | None, tolerance: float = TOLERANCE) -> bool:
    """Each slice along the first axis is held to its own size, so that small rows count."""
    if found is None or not expected or [(t.shape, t.dtype) for t in found] != [(t.shape, t.dtype) for t in expected]:
        return False

    def sizes(tensor: Tensor) -> Tensor:
        norms: Tensor = (tensor.flatten(1) if tensor.dim() > 1 else tensor.reshape(1, -1)).norm(dim=1)
        return norms

    pairs = ((ours.double(), theirs.double()) for ours, theirs in zip(found, expected, strict=True))
    return all(bool((sizes(ours - theirs) <= tolerance * sizes(theirs)).all()) for ours, theirs in pairs)


def agree(ours: Callable[[], Any], theirs: Callable[[], Any], leaves: Sequence[Tensor]) -> bool:
    """In results and gradients. Call it within `probing`."""
    return alike(observe(ours, leaves), observe(theirs, leaves))
