"""The two custom ops through which a compiled or exported graph calls any implementation of any op."""

import contextlib
import functools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from popcorn.declare.case import dtype_named
from popcorn.declare.spec import Arguments, OpSpec
from popcorn.declare.split import Backward, Split
from popcorn.dispatch.implementation import Implementation
from popcorn.dispatch.registry import KERNELS
from popcorn.dispatch.workload import option_values
from popcorn.measure.trial import as_outputs, neutral_modes


class Crossing(NamedTuple):
    """A call but for its tensors. A graph holds it as text, so `fingerprint` is part of the compiler's cache keys.

    `orders` has each tensor's axes, outermost first. Its gradient and an output of its shape are laid out so.
    """

    op: str
    impl: str
    fingerprint: str
    dtypes: dict[str, str]
    orders: dict[str, list[int]]
    options: dict[str, Any]
    autocast: str | None
    outputs: int
    grad: tuple[str, ...]
    split: bool

    def text(self) -> str:
        return json.dumps(self._asdict(), default=repr)

    @property
    def spec(self) -> OpSpec:
        return KERNELS[self.op].spec

    @property
    def implementation(self) -> Implementation:
        return KERNELS[self.op].subject.named(self.impl)

    def halves(self) -> Split | None:
        return self.implementation.load_split() if self.split else None

    def arguments(self, tensors: dict[str, Tensor]) -> Arguments:
        return {param.name: tensors.get(param.name) for param in self.spec.tensors} | self.options

    def kept(self) -> list[str | int]:
        halves = self.halves()
        wanted = self.dtypes if halves is None else halves.keeps(self.grad)
        return [name for name in wanted if isinstance(name, int) or name in self.dtypes]

    def computed(self) -> list[str]:
        """The gradients that the backward op returns: it may not return one tensor twice."""
        twins = halves.twins if (halves := self.halves()) else ()
        alike = {(self.dtypes[name], str(self.orders[name])) for name in twins}
        repeated = twins[1:] if set(twins) <= set(self.grad) and len(alike) == 1 else ()
        return [name for name in self.grad if name not in repeated]

    def output_order(self, position: int, rank: int) -> Sequence[int]:
        returns = self.spec.returns[position : position + 1]
        like = (self.orders.get(param.name) for param in self.spec.tensors if param.pattern in returns)
        return next((order for order in like if order is not None and len(order) == rank), range(rank))

    def precision(self, device: torch.device) -> contextlib.AbstractContextManager[Any]:
        if self.autocast is None and not torch._C._is_any_autocast_enabled():
            return contextlib.nullcontext()
        dtype = dtype_named(self.autocast) if self.autocast else None
        return torch.autocast(device.type, dtype, enabled=dtype is not None)


@functools.lru_cache(4096)
def _read(text: str) -> Crossing:
    crossing = Crossing(**json.loads(text))
    return crossing._replace(grad=tuple(crossing.grad), options=option_values(crossing.spec, crossing.options))


def _laid_out(tensor: Tensor, order: Sequence[int], taken: set[int]) -> Tensor:
    """As the fake promised: dense in this order, aligned, and sharing no memory with the tensors in `taken`."""
    dense = tensor.permute(*order).is_contiguous() if order else True
    if not dense or tensor.storage_offset() or tensor.untyped_storage().data_ptr() in taken:
        tensor = _empty(tensor.shape, order, tensor.dtype, tensor.device).copy_(tensor)
    taken.add(tensor.untyped_storage().data_ptr())
    return tensor


def _empty(shape: Sequence[Any], order: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty_permuted(shape, list(order), dtype=dtype, device=device)


def _addresses(tensors: Sequence[Tensor]) -> set[int]:
    return {tensor.untyped_storage().data_ptr() for tensor in tensors}


@torch.library.custom_op("popcorn::forward", mutates_args=())
def forward(tensors: list[Tensor], call: str) -> list[Tensor]:
    """The outputs, then a split implementation's residuals."""
    crossing = _read(call)
    arguments = crossing.arguments(dict(zip(crossing.dtypes, tensors, strict=True)))
    with torch.no_grad(), crossing.precision(tensors[0].device):
        if halves := crossing.halves():
            outputs, residuals = halves.forward(arguments, crossing.grad)
        else:
            outputs, residuals = as_outputs(crossing.spec.call(crossing.implementation.load(), arguments)), ()
    taken = _addresses(tensors)
    return [*(_laid_out(y, crossing.output_order(at, y.dim()), taken) for at, y in enumerate(outputs)), *residuals]


@forward.register_fake
def _forward_shapes(tensors: list[Tensor], call: str) -> list[Tensor]:
    crossing = _read(call)
    arguments = crossing.arguments(dict(zip(crossing.dtypes, tensors, strict=True)))
    with torch.no_grad(), crossing.precision(tensors[0].device):
        outputs = as_outputs(crossing.spec.results_like(arguments))
        residuals = halves.residuals(arguments, crossing.grad) if (halves := crossing.halves()) else ()
    empties = [_empty(y.shape, crossing.output_order(at, y.dim()), y.dtype, y.device) for at, y in enumerate(outputs)]
    return [*empties, *residuals]


def _gradients(crossing: Crossing, saved: Sequence[Tensor], upstream: Sequence[Tensor]) -> dict[str, Any]:
    kept = dict(zip(crossing.kept(), saved, strict=False))
    inputs = {name: tensor for name, tensor in kept.items() if isinstance(name, str)}
    if halves := crossing.halves():
        outputs = {at: tensor for at, tensor in kept.items() if isinstance(at, int)}
        return halves.backward(
            Backward(crossing.arguments(inputs), outputs, saved[len(kept) :], upstream, crossing.grad)
        )
    device = saved[0].device
    with neutral_modes(device):
        leaves = {name: tensor.detach().requires_grad_(name in crossing.grad) for name, tensor in inputs.items()}
        with crossing.precision(device):
            results = as_outputs(crossing.spec.call(crossing.implementation.load(), crossing.arguments(leaves)))
        used = [(y, dy) for y, dy in zip(results, upstream, strict=True) if y.requires_grad]
        wanted = [leaves[name] for name in crossing.grad]
        found = torch.autograd.grad([y for y, _ in used], wanted, [dy for _, dy in used], allow_unused=True)
    return {n: torch.zeros_like(leaves[n]) if g is None else g for n, g in zip(crossing.grad, found, strict=True)}


@torch.library.custom_op("popcorn::backward", mutates_args=())
def backward(saved: list[Tensor], upstream: list[Tensor], sizes: list[int], call: str) -> list[Tensor]:
    """`sizes` holds the gradients' shapes end to end, since their inputs may not be among `saved`."""
    crossing = _read(call)
    with torch.no_grad():
        found, taken = _gradients(crossing, saved, upstream), _addresses([*saved, *upstream])
        typed = {name: found[name].to(dtype_named(crossing.dtypes[name])) for name in crossing.computed()}
        return [_laid_out(gradient, crossing.orders[name], taken) for name, gradient in typed.items()]


@backward.register_fake
def _backward_shapes(saved: list[Tensor], upstream: list[Tensor], sizes: list[int], call: str) -> list[Tensor]:
    crossing, rest, empties = _read(call), iter(sizes), []
    for name in crossing.computed():
        order, dtype = crossing.orders[name], dtype_named(crossing.dtypes[name])
        empties.append(_empty([next(rest) for _ in order], order, dtype, upstream[0].device))
    return empties


def _save(ctx: Any, inputs: tuple[list[Tensor], str], output: list[Tensor]) -> None:
    crossing = _read(inputs[1])
    tensors = dict(zip(crossing.dtypes, inputs[0], strict=True))
    results, residuals = output[: crossing.outputs], output[crossing.outputs :]
    ctx.mark_non_differentiable(*residuals)
    # An exported program may be asked for gradients that it was not traced with.
    needed = tuple(name for name, tensor in tensors.items() if tensor.requires_grad)
    if not set(needed) <= set(crossing.grad):
        crossing, residuals = crossing._replace(grad=needed, split=False), []
    kept = [tensors[name] if isinstance(name, str) else results[name] for name in crossing.kept()]
    ctx.save_for_backward(*kept, *residuals)
    ctx.crossing, ctx.sizes = crossing, [size for name in crossing.computed() for size in tensors[name].shape]


def _differentiate(ctx: Any, incoming: list[Tensor]) -> tuple[list[Tensor | None], None]:
    crossing: Crossing = ctx.crossing
    saved, upstream, halves = list(ctx.saved_tensors), incoming[: crossing.outputs], crossing.halves()
    if halves and halves.traceable:
        found = _gradients(crossing, saved, upstream)
    else:
        found = dict(zip(crossing.computed(), backward(saved, upstream, ctx.sizes, crossing.text()), strict=True))
    if halves and halves.twins and halves.twins[1] in crossing.grad and halves.twins[1] not in found:
        found[halves.twins[1]] = found[halves.twins[0]]
    return [found.get(name) for name in crossing.dtypes], None


forward.register_autograd(_differentiate, setup_context=_save)
