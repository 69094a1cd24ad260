"""Chooses for a call whose tensors are fake and whose sizes may be symbols.

Comparing a symbol adds a guard to the graph, and each guard that fails costs a compile. So this compares only where the
answer changes the choice, and the inlined reference, which is right at any size, needs no guard.
"""

import itertools
import math
from typing import Protocol

import torch
from torch import Tensor

from popcorn.compile.boundary import GraphCall
from popcorn.declare.binding import bind
from popcorn.declare.case import Case
from popcorn.declare.plan import dims_for
from popcorn.declare.spec import HUGE, Arguments
from popcorn.evidence.record import REFERENCE
from popcorn.implementations.definition import OpDefinition
from popcorn.implementations.implementation import Implementation
from popcorn.measure.trial import as_outputs, gaps_in
from popcorn.selection.objective import Criteria
from popcorn.torch_private import example_of, unset_fake_temporarily, untraced

# The most tokens in each band, and the count at which it is ranked.
BANDS = ((256, 64), (2048, 1024), (math.inf, 8192))


class Chooses(Protocol):
    """What tracing asks of `call.chooser.Chooser`."""

    definition: OpDefinition

    def order(self, case: Case, device: torch.device, criteria: Criteria) -> list[Implementation]: ...
    def accept_forced(self, impl: Implementation, case: Case, device: torch.device) -> None: ...
    def admits_every_length(self, impl: Implementation, case: Case, device: torch.device) -> bool: ...
    def note(self, case: Case, device: torch.device, ran: str) -> None: ...


class SymbolicCall:
    """`case` is the example that is being traced. Making it adds no guard."""

    def __init__(self, chooser: Chooses, arguments: Arguments) -> None:
        self._chooser, self._spec, self._arguments = chooser, chooser.definition.spec, arguments
        self.tensors = {p.name: arguments[p.name] for p in self._spec.tensors if isinstance(arguments[p.name], Tensor)}
        self._dynamic = any(not isinstance(size, int) for tensor in self.tensors.values() for size in tensor.shape)
        examples = {name: _Example(tensor) for name, tensor in self.tensors.items()}
        self.case, self.device = bind(self._spec, arguments | examples, tensor_type=_Example)

    @staticmethod
    def has_sizes(arguments: Arguments) -> bool:
        tensors = [value for value in arguments.values() if isinstance(value, Tensor)]
        return all(example_of(size) for tensor in tensors for size in tensor.shape)

    def choose(self, criteria: Criteria) -> Implementation:
        if not self._dynamic:
            return self._chooser.order(self.case, self.device, criteria)[0]
        chosen = self._best(self.case, criteria) if self._is_huge(self.case) else self._by_band(criteria)
        return chosen if chosen.name == REFERENCE or self._guard_for(chosen) else self._reference()

    def _by_band(self, criteria: Criteria) -> Implementation:
        spec, choices = self._spec, []
        fixed = spec.fixed_dims(self.case.dims)
        for _, tokens in BANDS:
            dims = dims_for(spec, tokens, fixed)
            case = self.case._replace(dims=spec.fitted({name: dims[name] for name in self.case.dims}))
            # A band is not ranked past the line for 64-bit offsets, whose evidence the example does not need.
            choices.append(self._best(self.case if self._is_huge(case) else case, criteria))
        for (most, _), (low, high) in zip(BANDS, itertools.pairwise(choices), strict=False):
            if low is not high and spec.tokens(self._symbolic().dims) <= most:
                return low
        return choices[-1]

    def _best(self, case: Case, criteria: Criteria) -> Implementation:
        chooser = self._chooser
        for impl in chooser.order(case, self.device, criteria):
            if impl.name == REFERENCE or chooser.admits_every_length(impl, self.case, self.device):
                return impl
        return self._reference()

    def _reference(self) -> Implementation:
        return self._chooser.definition.named(REFERENCE)

    def _symbolic(self) -> Case:
        return bind(self._spec, self._arguments)[0]

    def _is_huge(self, case: Case) -> bool:
        return any(count > HUGE for count in self._spec.element_counts(case))

    def _guard_for(self, impl: Implementation) -> bool:
        """Guards the graph to the calls that the example's admission covers. False if a limit refuses the example."""
        spec, case = self._spec, self._symbolic()
        widths = {name: int(size) for name, size in spec.fixed_dims(case.dims).items()}
        case = case._replace(dims=case.dims | widths)
        spec.shape_class(case.dims)
        self._is_huge(case)
        return not impl.objections(case)

    def require(self, impl: Implementation) -> None:
        """For a forced implementation. Its limits become guards."""
        impl.refuse_if(impl.refusals(self.case, self.device), self._spec.name)
        self._chooser.accept_forced(impl, self.case, self.device)
        impl.limit_refusals(self._symbolic())

    def graph_call(self, impl: Implementation) -> tuple[GraphCall, bool, tuple[int, ...]]:
        """Also whether the op returns a tuple, and where that holds None."""
        spec, case = self._spec, self.case
        with next(iter(self.tensors.values())).fake_mode, untraced(), torch.no_grad():
            result = spec.results_like(self._arguments)
        orders = {name: _axis_order(tensor) for name, tensor in self.tensors.items()}
        with unset_fake_temporarily():
            impl.load()
        split = bool(case.grad) and impl.has_split
        facts = (case.dtypes, orders, case.options, case.autocast, len(as_outputs(result)), case.grad, split)
        graph_call = GraphCall(spec.name, impl.name, impl.fingerprint, *facts)
        return graph_call, isinstance(result, tuple | list), gaps_in(result)


class _Example:
    """What binding reads of a tensor, with each symbol replaced by its value in this call."""

    def __init__(self, fake: Tensor) -> None:
        self.shape = tuple(map(example_of, fake.shape))
        self.dtype, self.device, self.requires_grad = fake.dtype, fake.device, fake.requires_grad


def _axis_order(tensor: Tensor) -> list[int]:
    """The last axis stays innermost, as in every kernel's results."""
    if not tensor.dim():
        return []
    strides = [example_of(stride) or 0 for stride in tensor.stride()[:-1]]
    axes = list(range(len(strides)))
    return [*(sorted(axes, key=lambda axis: -strides[axis]) if all(strides) else axes), len(strides)]
