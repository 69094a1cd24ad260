"""Prints the kernels that the gated delta rule would compile over several calls. Run outside the interpreter.

python delta_ahead_of_time.py CAPABILITY WIDTH

A kernel that needs too much shared memory even with a pipeline of one stage is an error.
"""

import json
import sys

import torch
from ahead_of_time import LIMIT_KIB, shared_bytes, source_of
from triton.backends.compiler import GPUTarget

from popcorn.backends.popcorn import launch

capability, width = map(int, sys.argv[1:])
compiled = {}


def lay_out_instead(kernel, plan, key, tensors):
    kept, _, warps, scalars = plan
    if (id(kept), key) not in compiled:
        compiled[id(kept), key] = name = kernel.jit.fn.__name__
        # Only Hopper is promised the whole pipeline.
        scalars = (*scalars[:-1], 1) if kernel.pipelined and capability != 90 else scalars
        needed = shared_bytes(source_of(kernel, (*tensors, *scalars)), GPUTarget("cuda", capability, 32), warps)
        assert needed <= LIMIT_KIB[capability] * 1024, f"{name} needs {needed} bytes"


launch.Kernel._ordinary = lay_out_instead
# The kernels take it when they are imported.
from popcorn.backends.popcorn.delta.rule import gated_delta_rule  # noqa: E402

for batch, seq, heads, group, grad in [
    (1, 48, 1, 1, True),
    (3, 1, 16, 2, True),
    (2, 131, 3, 1, True),
    (2, 1, 1, 1, False),
]:
    shapes = [(heads, width)] * 2 + [(heads * group, width)] + [(heads * group,)] * 2
    inputs = [torch.zeros(batch, seq, *shape, dtype=torch.bfloat16, requires_grad=grad) for shape in shapes]
    out = gated_delta_rule(*inputs, None, None, False, None, seq > 1)
    if grad:
        out.sum().backward()
print(json.dumps(list(compiled.values())))
