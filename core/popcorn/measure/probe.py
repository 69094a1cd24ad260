"""Checks a case on a sample of its rows, where float64 for all of them would not fit."""

import torch
from torch import Tensor

from popcorn.declare.case import Case
from popcorn.declare.samples import flatten
from popcorn.declare.shapes import Pattern, place_of
from popcorn.declare.spec import Arguments, OpSpec
from popcorn.measure.trial import Mismatch, gradient_name, output_name

WHOLE_LIMIT = 2**26
SAMPLE_ELEMENTS = 2**25


class Probe:
    """The implementation runs on every row. Rows outside the sample get no incoming gradient, or an ignored label,
    so that sums over rows equal the sample's own. A small case has no sample, and every method passes it through.
    """

    def __init__(self, spec: OpSpec, case: Case, device: torch.device, whole: bool = False) -> None:
        self.spec = spec
        self.index: Tensor | None = None
        self.total = case.dims.get(spec.rows or "", 1)
        if whole or self.total == 0 or spec.rows is None:
            return
        doubled = case._replace(dims=case.dims | {spec.rows: 2 * self.total})
        counts = zip(spec.element_counts(case), spec.element_counts(doubled), strict=True)
        elements = max((count for count, more in counts if more > count), default=0)
        count = max(2, self.total * SAMPLE_ELEMENTS // max(elements, 1))
        # Rows that another dim must follow, as a batch's states do, cannot be cut alone.
        separable = all(rule.holds(case.dims | {spec.rows: count}) for rule in spec.rules)
        if elements > WHOLE_LIMIT and count < self.total and separable:
            # The two ends are where offsets overflow and where partial blocks are.
            end = max(1, count // 4)
            order = torch.randperm(self.total - 2 * end, generator=torch.Generator().manual_seed(0))
            rows = [torch.arange(end), order[: count - 2 * end].sort().values + end, torch.arange(-end, 0) + self.total]
            self.index = torch.cat(rows).to(device)

    def silence_other_rows(self, arguments: Arguments) -> Arguments:
        if self.index is None:
            return arguments
        arguments = flatten(self.spec, arguments)
        for param in self.spec.tensors:
            silent = param.domain.silent_value(arguments) if param.domain else None
            if silent is not None:
                arguments[param.name] = self._only_sampled(arguments[param.name], param.pattern, silent)
        return arguments

    def arguments(self, arguments: Arguments) -> Arguments:
        present = [param for param in self.spec.tensors if arguments[param.name] is not None]
        return arguments | {param.name: self._cut(arguments[param.name], param.pattern) for param in present}

    def output(self, tensor: Tensor, position: int) -> Tensor:
        return self._cut(tensor, self._output_pattern(position))

    def full_shape(self, sample: Tensor, position: int) -> list[int]:
        shape = list(sample.shape)
        if (place := self._place(sample, self._output_pattern(position))) is not None:
            shape[place] = self.total
        return shape

    def upstream(self, gradient: Tensor, position: int) -> Tensor:
        return self._only_sampled(gradient, self._output_pattern(position), 0)

    def results(self, outputs: tuple[Tensor, ...], gradients: dict[str, Tensor | None]) -> dict[str, Tensor | None]:
        """Outputs and gradients by name, cut to the sample."""
        results: dict[str, Tensor | None] = {}
        for position, output in enumerate(outputs):
            results[output_name(position, len(outputs))] = self.output(output.detach(), position)
        patterns = {gradient_name(param.name): param.pattern for param in self.spec.tensors}
        for name, gradient in gradients.items():
            results[name] = None if gradient is None else self._cut_gradient(name, gradient, patterns[name])
        return results

    def _cut_gradient(self, name: str, gradient: Tensor, pattern: Pattern) -> Tensor:
        if (place := self._place(gradient, pattern)) is None:
            return gradient
        others = [axis for axis in range(gradient.dim()) if axis != place]
        largest = torch.linalg.vector_norm(gradient, torch.inf, others) if others else gradient
        if (largest != 0).index_fill(0, self._rows(), False).any():
            raise Mismatch(f"{name} is not zero in rows that have no incoming gradient")
        return self._cut(gradient, pattern)

    def _rows(self) -> Tensor:
        assert self.index is not None
        return self.index

    def _output_pattern(self, position: int) -> Pattern:
        return self.spec.returns[position] if position < len(self.spec.returns) else ()

    def _place(self, tensor: Tensor, pattern: Pattern) -> int | None:
        return None if self.index is None or tensor.dim() == 0 else place_of(pattern, self.spec.rows)

    def _cut(self, tensor: Tensor, pattern: Pattern) -> Tensor:
        place = self._place(tensor, pattern)
        return tensor if place is None else tensor.index_select(place, self._rows())

    def _only_sampled(self, tensor: Tensor, pattern: Pattern, elsewhere: int) -> Tensor:
        if (place := self._place(tensor, pattern)) is None:
            return tensor
        return torch.full_like(tensor, elsewhere).index_copy_(place, self._rows(), self._cut(tensor, pattern))
