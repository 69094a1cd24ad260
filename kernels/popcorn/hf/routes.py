"""How a language model's head may reach its loss.

A head is called in the forward only, since it may be another function by the backward. Unless it is known to hold no
collective it is called once, since ranks differ in their lengths and labels.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from popcorn.hf.swap import is_plain
from popcorn.nn.loss import chunked_loss, linear_loss
from popcorn.nn.operand import operand_dtype

_FSDP1 = "torch.distributed.fsdp.fully_sharded_data_parallel.FullyShardedDataParallel"
_SAVED_BY_PEFT = "peft.utils.other.ModulesToSaveWrapper"
_LORA = "peft.tuners.lora.layer.Linear"


def head_route(head: Any) -> str:
    """One of "fused" (no logits), "chunked" (the loss of its logits, in chunks) and "logits"."""
    linears = _linears(head)
    # Dynamo cannot lend a forward to a layer within the head.
    if linears and (linears[0] is head or not torch.compiler.is_compiling()):
        return "fused"
    return "chunked" if all(is_plain(inner) for inner in head.modules()) else "logits"


def _is(module: Any, name: str) -> bool:
    return any(f"{kind.__module__}.{kind.__name__}" == name for kind in type(module).__mro__)


def _linears(module: Any, sharded: bool = False) -> list[Any]:
    """The plain layers that a call may end in, if all that surrounds them passes any result through."""
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    by_fsdp2 = hooks and all(getattr(hook, "__module__", "").startswith("torch.distributed.fsdp") for hook in hooks)
    if not (is_plain(module) or (by_fsdp2 and "forward" not in module.__dict__)):
        return []
    sharded = sharded or bool(hooks)
    if type(module).forward is nn.Linear.forward:
        # Reading a parametrised weight computes it.
        return [module] if sharded or is_parametrized(module) or type(module.weight) in (nn.Parameter, Tensor) else []
    if _is(module, _FSDP1):
        return _linears(module.module, True)
    if _is(module, _SAVED_BY_PEFT):
        found = [_linears(inner, sharded) for inner in (module.original_module, *module.modules_to_save.values())]
        return [linear for each in found for linear in each] if all(found) else []
    return []


def in_place_of_product(head: Any, hidden: Tensor, work: Callable[[Any, Tensor], Tensor]) -> Tensor:
    """Gives `work(linear, x)`, from inside the head's own call, which chooses the layer and gathers its weight."""
    linears, results = _linears(head), []
    if linears[0] is head and is_plain(head):
        return work(head, hidden)

    def forward(linear: Any, x: Tensor) -> Tensor:
        results.append(work(linear, x))
        return results[0]

    for linear in linears:
        linear.forward = functools.partial(forward, linear)
    try:
        returned: Tensor = head(hidden)
    finally:
        for linear in linears:
            del linear.forward
    # FSDP2 may round what is returned, but its backward must still pass that way.
    return returned if returned.dtype is results[0].dtype else torch.stack((results[0], returned))[0]


def head_loss(
    head: Any,
    route: str,
    classes: int,
    hidden: Tensor,
    targets: Tensor,
    ignored: int,
    smoothing: float,
    reduction: str,
    softcap: float | None,
    scale: float = 1.0,
) -> Tensor:
    """The loss of `scale` times the head's logits, by a route that does not hold them all."""

    def scaled(tensor: Any) -> Any:
        return tensor if scale == 1 or tensor is None else tensor * scale

    def fused(linear: Any, x: Tensor) -> Tensor:
        return linear_loss(
            scaled(x), linear.weight, targets, scaled(linear.bias), ignored, smoothing, reduction, softcap
        )

    if route == "fused":
        return in_place_of_product(head, hidden, fused)
    each, x = (lambda rows: scaled(head(rows)), hidden) if takes_chunks(head) else (None, scaled(head(hidden)))
    return chunked_loss(each, classes, x, targets, ignored, smoothing, reduction, softcap)


def takes_chunks(head: Any) -> bool:
    """Whether it is a plain LoRA, for which many small calls give what one gives, and hold no more."""
    if not _is(head, _LORA) or getattr(head, "lora_variant", None):
        return False
    parts = [inner for inner in head.modules() if inner is not head]
    return (
        all(type(part) in (nn.Linear, nn.Identity, nn.Dropout, nn.ModuleDict, nn.ParameterDict) for part in parts)
        and not any(type(part) is nn.Dropout and part.training for part in parts)
        and all(type(parameter) is nn.Parameter for parameter in head.parameters())
        # Otherwise each call would hold a cast copy of the weight.
        and operand_dtype(head.weight) is head.weight.dtype
    )
