"""A case as a point among the measured ones."""

import math
from collections.abc import Mapping

from popcorn.declare.case import Case
from popcorn.declare.spec import HUGE, OpSpec
from popcorn.evidence.cache import Entry
from popcorn.evidence.record import Size

OTHER_SHAPE_CLASS = 2.0


def size_of(spec: OpSpec, case: Case) -> Size:
    counts = spec.element_counts(case)
    return Size(spec.shape_class(case.dims), spec.tokens(case.dims), sum(counts), max(counts) > HUGE)


class Position:
    def __init__(self, spec: OpSpec, case: Case) -> None:
        self.case, self.kind, self.size = case, spec.kind(case), size_of(spec, case)
        self.lengths = [name for name in spec.lengths if name in case.dims]
        self._fixed = list(spec.fixed_dims(case.dims))

    def distance(self, entry: Entry) -> float:
        return self._gap(self.case.dims, self.size.tokens, entry)

    def between(self, one: Entry, other: Entry) -> float:
        return self._gap(one.dims, one.size.tokens, other)

    def verdict_distance(self, entry: Entry) -> float:
        """For passes and failures, where a shape of another class says little however near its size."""
        differences = (entry.size.shape_class != self.size.shape_class) + (entry.size.huge != self.size.huge)
        return self.distance(entry) + OTHER_SHAPE_CLASS * differences + 1e-6 * (entry.dims != self.case.dims)

    def covered_by(self, entry: Entry) -> bool:
        """An odd width exercises every ragged path, so it also covers an even width that is not a multiple of 8."""
        mine, theirs = self.size.shape_class.split(), entry.size.shape_class.split()
        pairs = zip(mine, theirs, strict=False)
        return len(mine) == len(theirs) and all(have in (want, want.replace("even", "odd")) for want, have in pairs)

    def _gap(self, dims: Mapping[str, int], tokens: int, entry: Entry) -> float:
        pairs = [(tokens, entry.size.tokens), *((dims.get(name, 1), entry.dims.get(name, 1)) for name in self._fixed)]
        return sum(abs(math.log(max(one, 1) / max(other, 1))) for one, other in pairs)
