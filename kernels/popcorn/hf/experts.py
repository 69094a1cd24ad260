"""Recognises a module that holds a mixture's experts in stacked weights, and gives it the `experts` op.

transformers' `ExpertsInterface` is chosen by the config, which other models may share, so the forward is swapped.
"""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from popcorn.hf.experts_probe import BIASES, WEIGHTS, probed_variant
from popcorn.hf.swap import Forward, is_plain
from popcorn.kernels import experts

_PLAIN_TENSORS = (nn.Parameter, Tensor)
# Any other was asked for by name.
_USUAL_IMPLEMENTATIONS = (None, "auto", "eager", "batched_mm", "grouped_mm")


def experts_variant(module: Any, seen: dict[Any, Any] | None = None) -> tuple[Any, ...] | str | None:
    """The settings for `experts_forward`, or why it is left alone. None if it holds no experts.

    Given one `seen` for all of a model's modules, it probes like layers once.
    """
    # A wrapper may pass attributes on, and reading a parametrised weight computes it.
    members = {**vars(module), **module._buffers, **module._parameters}
    held = {name: value for name, value in members.items() if value is not None}
    parametrised = set(module.parametrizations) if is_parametrized(module) else set()
    names = held.keys() | parametrised
    if "down_proj" not in names or names.isdisjoint(("gate_up_proj", "up_proj")):
        return None
    if parametrised:
        return "its weights are parametrised"
    if "gate_up_proj" not in names:
        return "it has no fused gate and up weight"
    found = _obstacle(module, held) or probed_variant(module, held, {} if seen is None else seen)
    return found or "it computes something other than experts does"


def options_of(module: Any, variant: tuple[Any, ...]) -> dict[str, Any]:
    biases = {name.replace("_proj", ""): getattr(module, name, None) is not None for name in BIASES}
    return biases | {option.name: value for option, value in zip(experts.spec.options, variant[1:], strict=True)}


def _obstacle(module: Any, held: dict[str, Any]) -> str | None:
    gate_up, down = weights = [held[name] for name in WEIGHTS]
    # FSDP makes a DTensor whole before the forward.
    if not all(_is_plain_float(each.to_local() if hasattr(each, "device_mesh") else each) for each in weights):
        return "its weights are quantised"
    others = [name for name, value in held.items() if isinstance(value, Tensor) and name not in WEIGHTS + BIASES]
    others += [name for name, child in module.named_children() if [*child.parameters(), *child.buffers()]]
    if others:
        return f"it also holds {others[0]}"
    # FSDP1 flattens them between calls.
    if gate_up.dim() != 1 and not (gate_up.dim() == down.dim() == 3 and len(gate_up) == len(down)):
        return "its weights are not one matrix for each expert"
    if len(_argument_names(type(module))) < 3:
        return "it does not take a router's choices and weights"
    if _implementation(module) not in _USUAL_IMPLEMENTATIONS:
        return f"its config asks for {_implementation(module)!r}"
    return None if all(is_plain(inner) for inner in module.modules() if inner is not module) else "its gate has hooks"


def _is_plain_float(weight: Any) -> bool:
    return type(weight) in _PLAIN_TENSORS and weight.is_floating_point() and weight.dtype.itemsize > 1


def _implementation(module: Any) -> str | None:
    return getattr(getattr(module, "config", None), "_experts_implementation", None)


def _argument_names(kind: Any) -> tuple[str, ...]:
    parameters = inspect.signature(kind.forward).parameters.values()
    return tuple(each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD)[1:4]


def _is_routed(x: Any, choices: Any, shares: Any) -> bool:
    plain = type(x) in _PLAIN_TENSORS and type(choices) is Tensor and type(shares) in _PLAIN_TENSORS
    return plain and choices.shape == shares.shape and choices.shape[:-1] == x.shape[:-1]


def _judged(shares: Tensor, x: Tensor) -> Tensor:
    """The op is checked in bfloat16 throughout, and in every other precision with float32 shares."""
    uniform = shares.dtype is x.dtype is torch.bfloat16 and not torch.is_autocast_enabled(x.device.type)
    return shares if uniform else shares.to(torch.promote_types(shares.dtype, torch.float32))


def _no_kernel(*arguments: Any) -> None:
    return None


def experts_forward(stock: Any, transposed: bool, *options: Any) -> Forward:
    """`options` are the op's own, after its biases."""
    names = _argument_names(stock)

    def by_kernel(self: Any, x: Tensor, choices: Tensor, shares: Tensor) -> Tensor | None:
        gate_up, down = self.gate_up_proj, self.down_proj
        if not (_is_plain_float(gate_up) and _is_plain_float(down) and _is_routed(x, choices, shares)):
            return None
        if _implementation(self) not in _USUAL_IMPLEMENTATIONS or not all(is_plain(each) for each in self.children()):
            return None
        weights = (gate_up.mT, down.mT) if transposed else (gate_up, down)
        biases = [getattr(self, name, None) for name in BIASES]
        y = experts.lean(x, choices.long(), _judged(shares, x), *weights, *biases, *options, otherwise=_no_kernel)
        return None if y is None else y.to(x.dtype)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        given: list[Any] = [*args, *(kwargs.get(name) for name in names[len(args) :])]
        y = by_kernel(self, *given) if len(args) + len(kwargs) == len(given) == 3 else None
        return stock.forward(self, *args, **kwargs) if y is None else y

    return forward
