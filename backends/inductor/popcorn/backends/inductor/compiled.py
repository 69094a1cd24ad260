"""Compiles a reference once for each set of widths, dtypes and options, with its lengths left dynamic."""

import types
from collections.abc import Callable
from typing import Any

import torch
import torch._dynamo
import torch._functorch.config
from torch import Tensor

from popcorn.declare.shapes import ROWS, flat_shape, place_of
from popcorn.declare.spec import OpSpec
from popcorn.kernels._adapting import dense, refuse_second_order

MOST_PROGRAMS = 512
# Inductor tunes its reductions for the first length it sees, so short and long inputs get a program each.
SHORT_TOKENS = 256


def _compile_graph(graph: Any, example_inputs: Any) -> Any:
    from torch._inductor.compile_fx import compile_fx

    # A backward that reuses its saved tensors' memory could not run twice.
    with torch._functorch.config.patch(donated_buffer=False):
        return compile_fx(graph, example_inputs)


def _allow_second_backward(node: Any) -> None:
    """torch assumes the worst of a graph that was compiled with no list of donated buffers, so give it an empty one."""
    for candidate in (node, *(parent for parent, _ in node.next_functions)):
        metadata = getattr(getattr(candidate, "_forward_cls", None), "metadata", None)
        if metadata is not None and getattr(metadata, "bw_donated_idxs", ()) is None:
            metadata.bw_donated_idxs = []


class CompiledReference:
    def __init__(self, spec: OpSpec) -> None:
        self._spec = spec
        self._names = tuple(spec.signature.parameters)
        self._programs: dict[Any, Callable[..., Any]] = {}
        # A built-in op's rows are independent, so leading dimensions can be merged and rank costs no compile.
        self._merges_rows = spec.rows == ROWS and bool(spec.returns)
        self._tensors = [(self._names.index(p.name), p, spec.has_length(p)) for p in spec.tensors]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        values = [*args, *(kwargs[name] for name in self._names[len(args) :])]
        first = values[self._tensors[0][0]]
        if first.numel() == 0:
            return self._spec.reference(*args, **kwargs)
        present = [(at, param, long) for at, param, long in self._tensors if values[at] is not None]
        training = torch.is_grad_enabled() and any(values[at].requires_grad for at, _, _ in present)
        key, dynamic = list(values), []
        for at, param, long in present:
            tensor = dense(values[at])
            if self._merges_rows and tensor.dim() != len(param.pattern):
                tensor = tensor.reshape(flat_shape(param.pattern, tensor.shape))
            if not training:
                tensor = tensor.detach()
            elif not (tensor.requires_grad or long) and tensor.dim() == 1 and tensor.is_floating_point():
                # A frozen vector's gradient costs less than another compile.
                tensor = tensor.detach().requires_grad_()
            lengths = self._length_axes(param.pattern, tensor.shape)
            sizes = tuple(-1 if axis in lengths else size for axis, size in enumerate(tensor.shape))
            values[at], key[at] = tensor, (sizes, tensor.dtype, tensor.requires_grad, type(tensor))
            dynamic.append((at, lengths))

        kind = first.device.type
        autocast = torch.is_autocast_enabled(kind)
        short = first.numel() <= SHORT_TOKENS * first.shape[-1] if first.dim() else True
        followed = autocast and self._spec.follows_autocast and torch.get_autocast_dtype(kind)
        program_key = (*key, first.device, training, short, followed)
        program = self._programs.get(program_key)
        if program is None:
            program = self._new_program(program_key, values, dynamic)
        with torch.set_grad_enabled(training):
            if autocast and not followed:
                with torch.autocast(kind, enabled=False):
                    result = program(*values)
            else:
                result = program(*values)
        return self._finished(result, first)

    def _length_axes(self, pattern: Any, shape: torch.Size) -> list[int]:
        spare = len(shape) - len(pattern)
        axes = [axis for axis in pattern for _ in range(spare + 1 if axis.variadic else 1)]
        lengths = self._spec.lengths
        named = [axis.name in lengths or (axis.formula and not axis.needs().isdisjoint(lengths)) for axis in axes]
        # torch compiles a size of 1 apart whatever it is told.
        return [place for place, size in enumerate(shape) if named[place] and size > 1]

    def _new_program(self, key: Any, values: list[Any], dynamic: list[tuple[int, list[int]]]) -> Callable[..., Any]:
        """Each program has a code object of its own, so that torch's limit on recompiles is not shared."""
        spec, names = self._spec, self._names

        def program(*values: Any) -> Any:
            return spec.call(spec.reference, dict(zip(names, values, strict=True)))

        code = program.__code__.replace(co_name=f"{spec.name}_{len(self._programs)}")
        separate = types.FunctionType(code, program.__globals__, code.co_name, None, program.__closure__)
        compiled = torch.compile(separate, backend=_compile_graph, dynamic=False, fullgraph=True)

        def marked(*values: Any) -> Any:
            views = list(values)
            for at, axes in dynamic:
                if axes:
                    # The mark is an attribute, which must not be left on the caller's tensor.
                    views[at] = values[at].view_as(values[at]) if values[at].requires_grad else values[at].detach()
                    torch._dynamo.maybe_mark_dynamic(views[at], axes)
            return compiled(*views)

        if len(self._programs) >= MOST_PROGRAMS:
            self._programs.clear()
        self._programs[key] = marked
        return marked

    def _finished(self, result: Any, first: Tensor) -> Any:
        outputs = list(result) if isinstance(result, tuple | list) else [result]
        for position, output in enumerate(outputs):
            if output.grad_fn is not None:
                _allow_second_backward(output.grad_fn)
                output.grad_fn.register_prehook(refuse_second_order)
            if self._merges_rows and first.dim() != len(self._tensors[0][1].pattern) and output.dim():
                outputs[position] = self._with_leading(output, position, first)
        return tuple(outputs) if isinstance(result, tuple | list) else outputs[0]

    def _with_leading(self, output: Tensor, position: int, first: Tensor) -> Tensor:
        pattern = self._tensors[0][1].pattern
        start, place = place_of(pattern, ROWS), place_of(self._spec.returns[position], ROWS)
        if start is None or place is None:
            return output
        leading = first.shape[start : start + first.dim() - len(pattern) + 1]
        return output.reshape((*output.shape[:place], *leading, *output.shape[place + 1 :]))
