"""Lays out the shared memory of the convolution's and the scan's kernels, with no GPU, for calls of several lengths.

python state_space_ahead_of_time.py CAPABILITY DTYPE HEAD_DIM STATE_DIM
"""

import json
import sys

import torch
from ahead_of_time import LIMIT_KIB, name_of, shared_bytes, source_of
from triton.backends.compiler import GPUTarget

from popcorn.backends.popcorn import configs, launch

compiled = {}


def compile_instead(kernel, plan, key, tensors):
    kept, _, warps, scalars = plan
    if (id(kept), key) not in compiled:
        source = source_of(kernel, (*tensors, *scalars))
        compiled[id(kept), key] = name_of(kernel), shared_bytes(source, GPUTarget("cuda", capability, 32), warps)


def zeros(*shape):
    return torch.zeros(shape, dtype=dtype, requires_grad=True)


if __name__ == "__main__":
    dtype, (capability, head_dim, state_dim) = getattr(torch, sys.argv.pop(2)), map(int, sys.argv[1:])
    launch.Kernel._ordinary = compile_instead
    configs.capacity = lambda device: (132, LIMIT_KIB[capability] * 1024)
    # The kernels take both when they are imported.
    from popcorn.backends.popcorn.state_space.convolution import causal_conv1d
    from popcorn.backends.popcorn.state_space.scan import mamba2_scan

    for batch, seq, heads in (2, 48, 2), (1, 1, 1), (3, 17, 16), (1, 515, 3):
        x, b = zeros(batch, seq, heads, head_dim), zeros(batch, seq, 1, state_dim)
        causal_conv1d(x.flatten(2), zeros(heads * head_dim, 4), None, "silu", None, False, None).sum().backward()
        mamba2_scan(x, zeros(batch, seq, heads), zeros(heads), b, b, None, None, False, None).sum().backward()
    print(json.dumps([LIMIT_KIB[capability] * 1024, list(compiled.values())]))
