"""More gaps in Triton's interpreter: atomic additions in bfloat16, and the type of a comparison."""

import functools

import numpy as np
import triton.language as tl
from interpreter import complete as complete_the_rest
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle


def _add_bfloat16_atomically():
    plain = InterpreterBuilder.create_atomic_rmw

    def update(self, operation, pointers, values, mask, *ordering):
        if values.dtype.scalar != tl.bfloat16:
            return plain(self, operation, pointers, values, mask, *ordering)
        assert operation.name == "FADD"
        before, pending = self.create_masked_load(pointers, mask, None, None, None, False), mask.data.copy()
        # Each round takes one of the additions to each address, so that every addition is rounded.
        while (places := np.flatnonzero(pending)).size:
            now = np.zeros_like(pending)
            now.flat[places[np.unique(pointers.data.flat[places], return_index=True)[1]]] = True
            turn = TensorHandle(now, tl.int1)
            held = self.create_masked_load(pointers, turn, None, None, None, False)
            self.create_masked_store(pointers, self.create_fadd(held, values), turn, None, None)
            pending &= ~now
        return before

    InterpreterBuilder.create_atomic_rmw = update


def _compare_to_booleans():
    plain = InterpreterBuilder.binary_op

    def binary_op(self, left, right, op):
        result = plain(self, left, right, op)
        return TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result

    InterpreterBuilder.binary_op = binary_op


@functools.cache
def complete():
    complete_the_rest()
    _add_bfloat16_atomically()
    _compare_to_booleans()
