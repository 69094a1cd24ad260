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
from popcorn.errors import FileFormatError
from popcorn.implementations.catalog import definition_of
from popcorn.implementations.implementation import Implementation
from popcorn.measure.trial import as_outputs, neutral_modes
from popcorn.torch_private import any_autocast
from popcorn.workload.items import option_values

# Of a call's text, which exported programs hold. A text that states none is at 1.
CALL_FORMAT = 1


class GraphCall(NamedTuple):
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
        return json.dumps({"format": CALL_FORMAT, **self._asdict()}, default=repr)

    @property
    def spec(self) -> OpSpec:
        return definition_of(self.op).spec

    @property
    def implementation(self) -> Implementation:
        return definition_of(self.op).named(self.impl)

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
        if self.autocast is None and not any_autocast():
            return contextlib.nullcontext()
        dtype = dtype_named(self.autocast) if self.autocast else None
        return torch.autocast(device.type, dtype, enabled=dtype is not None)


@functools.lru_cache(4096)
def _read(text: str) -> GraphCall:
    fields = json.loads(text)
    if (version := fields.pop("format", 1)) != CALL_FORMAT:
        raise FileFormatError(f"this program calls Popcorn in the newer format {version}: upgrade popcorn-dispatch")
    graph_call = GraphCall(**fields)
    # The op may have gained options since the program was exported.
    options = {each.name: each.default for each in graph_call.spec.options}
    options |= option_values(graph_call.spec, graph_call.options)
    return graph_call._replace(grad=tuple(graph_call.grad), options=options)


def _laid_out(tensor: Tensor, order: Sequence[int], taken: set[int]) -> Tensor:
    """As the fake promised: dense in this order, aligned, and sharing no memory with the tensors in `taken`."""
    dense = tensor.permute(*order).is_contiguous() if order else True
    if not dense or tensor.storage_offset() or tensor.untyped_storage().data_ptr() in taken:
        tensor = _empty(tensor.shape, order, tensor.dtype, tensor.device).copy_(tensor)
    taken.add(tensor.untyped_storage().data_ptr())
    # Compiled code reuses memory unseen, so nothing that a kernel has attached to its result may go with it.
    return tensor.detach()


def _empty(shape: Sequence[Any], order: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty_permuted(shape, list(order), dtype=dtype, device=device)


def _addresses(tensors: Sequence[Tensor]) -> set[int]:
    return {tensor.untyped_storage().data_ptr() for tensor in tensors}


@torch.library.custom_op("popcorn::forward", mutates_args=())
def forward(tensors: list[Tensor], call: str) -> list[Tensor]:
    """The outputs, then a split implementation's residuals."""
    graph_call = _read(call)
    arguments = graph_call.arguments(dict(zip(graph_call.dtypes, tensors, strict=True)))
    with torch.no_grad(), graph_call.precision(tensors[0].device):
        if halves := graph_call.halves():
            outputs, residuals = halves.forward(arguments, graph_call.grad)
        else:
            outputs, residuals = as_outputs(graph_call.spec.call(graph_call.implementation.load(), arguments)), ()
    taken = _addresses(tensors)
    return [*(_laid_out(y, graph_call.output_order(at, y.dim()), taken) for at, y in enumerate(outputs)), *residuals]


@forward.register_fake
def _forward_shapes(tensors: list[Tensor], call: str) -> list[Tensor]:
    graph_call = _read(call)
    arguments = graph_call.arguments(dict(zip(graph_call.dtypes, tensors, strict=True)))
    with torch.no_grad(), graph_call.precision(tensors[0].device):
        outputs = as_outputs(graph_call.spec.results_like(arguments))
        residuals = halves.residuals(arguments, graph_call.grad) if (halves := graph_call.halves()) else ()
    empties = [_empty(y.shape, graph_call.output_order(at, y.dim()), y.dtype, y.device) for at, y in enumerate(outputs)]
    return [*empties, *residuals]


def _gradients(graph_call: GraphCall, saved: Sequence[Tensor], upstream: Sequence[Tensor]) -> dict[str, Any]:
    kept = dict(zip(graph_call.kept(), saved, strict=False))
    inputs = {name: tensor for name, tensor in kept.items() if isinstance(name, str)}
    if halves := graph_call.halves():
        outputs = {at: tensor for at, tensor in kept.items() if isinstance(at, int)}
        return halves.backward(
            Backward(graph_call.arguments(inputs), outputs, saved[len(kept) :], upstream, graph_call.grad)
        )
    device = saved[0].device
    with neutral_modes(device):
        leaves = {name: tensor.detach().requires_grad_(name in graph_call.grad) for name, tensor in inputs.items()}
        with graph_call.precision(device):
            results = as_outputs(graph_call.spec.call(graph_call.implementation.load(), graph_call.arguments(leaves)))
        used = [(y, dy) for y, dy in zip(results, upstream, strict=True) if y.requires_grad]
        wanted = [leaves[name] for name in graph_call.grad]
        found = torch.autograd.grad([y for y, _ in used], wanted, [dy for _, dy in used], allow_unused=True)
    return {n: torch.zeros_like(leaves[n]) if g is None else g for n, g in zip(graph_call.grad, found, strict=True)}


@torch.library.custom_op("popcorn::backward", mutates_args=())
def backward(saved: list[Tensor], upstream: list[Tensor], sizes: list[int], call: str) -> list[Tensor]:
    """`sizes` holds the gradients' shapes end to end, since their inputs may not be among `saved`."""
    graph_call = _read(call)
    with torch.no_grad():
        found, taken = _gradients(graph_call, saved, upstream), _addresses([*saved, *upstream])
        typed = {name: found[name].to(dtype_named(graph_call.dtypes[name])) for name in graph_call.computed()}
        return [_laid_out(gradient, graph_call.orders[name], taken) for name, gradient in typed.items()]


@backward.register_fake
def _backward_shapes(saved: list[Tensor], upstream: list[Tensor], sizes: list[int], call: str) -> list[Tensor]:
    graph_call, rest, empties = _read(call), iter(sizes), []
    for name in graph_call.computed():
        order, dtype = graph_call.orders[name], dtype_named(graph_call.dtypes[name])
        empties.append(_empty([next(rest) for _ in order], order, dtype, upstream[0].device))
    return empties


def _save(ctx: Any, inputs: tuple[list[Tensor], str], output: list[Tensor]) -> None:
    graph_call = _read(inputs[1])
    tensors = dict(zip(graph_call.dtypes, inputs[0], strict=True))
    results, residuals = output[: graph_call.outputs], output[graph_call.outputs :]
    ctx.mark_non_differentiable(*residuals)
    # An exported program may be asked for gradients that it was not traced with.
    needed = tuple(name for name, tensor in tensors.items() if tensor.requires_grad)
    if not set(needed) <= set(graph_call.grad):
        graph_call, residuals = graph_call._replace(grad=needed, split=False), []
    kept = [tensors[name] if isinstance(name, str) else results[name] for name in graph_call.kept()]
    ctx.save_for_backward(*kept, *residuals)
    ctx.graph_call, ctx.sizes = graph_call, [size for name in graph_call.computed() for size in tensors[name].shape]


def _differentiate(ctx: Any, incoming: list[Tensor]) -> tuple[list[Tensor | None], None]:
    graph_call: GraphCall = ctx.graph_call
    saved, upstream, halves = list(ctx.saved_tensors), incoming[: graph_call.outputs], graph_call.halves()
    if halves and halves.traceable:
        found = _gradients(graph_call, saved, upstream)
    else:
        found = dict(zip(graph_call.computed(), backward(saved, upstream, ctx.sizes, graph_call.text()), strict=True))
    if halves and halves.twins and halves.twins[1] in graph_call.grad and halves.twins[1] not in found:
        found[halves.twins[1]] = found[halves.twins[0]]
    return [found.get(name) for name in graph_call.dtypes], None


forward.register_autograd(_differentiate, setup_context=_save)
