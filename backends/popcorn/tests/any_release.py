"""Compiles the kernels of a usual call of each op for an H100, using only what every release of Triton has.

python any_release.py [OP ...]

Nothing runs. It fails if an op's kernels do not compile, unless a limit keeps them from this release.
"""

import contextlib
import multiprocessing
import sys

import torch
import triton
from judging import small_case
from triton.backends.compiler import GPUTarget

from popcorn import KERNELS
from popcorn.backends.popcorn import MANIFEST
from popcorn.declare.manifest import FORWARD_ONLY
from popcorn.declare.samples import draw
from popcorn.measure.timer import Step

SIZES = {"head_dim": 64, "key_dim": 64, "value_dim": 64}


class Driver:
    def __init__(self):
        self.utils = self

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    def get_device_properties(self, device):
        return {"multiprocessor_count": 132, "max_shared_mem": 227 * 1024, "warpSize": 32}


def compile_in_place_of_launching(launched):
    run = triton.JITFunction.run

    def compile_only(kernel, *arguments, warmup, **options):
        assert run(kernel, *arguments, warmup=True, **options).asm["cubin"]
        launched.append(kernel)

    triton.runtime.driver.set_active(Driver())
    triton.JITFunction.run = compile_only
    torch.Tensor.get_device = lambda tensor: 0
    torch.cuda.device = contextlib.nullcontext


def compile_call(op, impl, case):
    compile_in_place_of_launching(launched := [])
    Step(op.spec, impl.load(), case, draw(op.spec, case, torch.device("cpu")))()
    assert launched


def main(*ops):
    failed = []
    for adapter in (each for each in MANIFEST.adapters if not each.plain_torch and each.op in (ops or [each.op])):
        op = KERNELS[adapter.op]
        impl = op.definition.named(f"popcorn:{adapter.variant}" if adapter.variant else "popcorn")
        dims = {dim: size for dim, size in SIZES.items() if dim in op.spec.dims}
        case = small_case(op.name, dims, grad=FORWARD_ONLY not in adapter.limits, tokens=80)
        if refusals := impl.limit_refusals(case):
            print(f"{op.name}[{impl.name}] {refusals[0].reason}", flush=True)
            continue
        # An old compiler can crash.
        process = multiprocessing.get_context("fork").Process(target=compile_call, args=(op, impl, case))
        process.start()
        process.join()
        print(f"{op.name}[{impl.name}] {'fails' if process.exitcode else 'compiles'}", flush=True)
        failed += [op.name] if process.exitcode else []
    sys.exit(f"Triton {triton.__version__} cannot compile {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
