"""Compiles, with no GPU, every kernel that some calls launch. Run as a script, outside the interpreter.

python ahead_of_time.py [--ops OP,...] CALLS:CARD,...[:whole] ...

CALLS names a function of `compiled_calls.py`, and CARD one of `cards.py`, or all. Tiles are chosen and launched as on
that card, whose limits a stand-in for Triton's driver reports and enforces. Nothing runs. It prints a line of JSON for
each kernel that is compiled, then for each call that cannot launch, and exits with 3 if there is one. Unless it is
`whole`, a compile stops once memory is laid out, which is a small part of its time.
"""

import argparse
import contextlib
import importlib
import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from cards import CARDS, MOST_THREADS, TENSOR_MEMORY_COLUMNS
from compiled_calls import CALLS, OFFERED
from triton._C.libtriton import amd, ir, nvidia, passes
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptx_version_from_options

import popcorn
from popcorn.declare.samples import draw
from popcorn.measure.timer import Step

COMPILE = triton.compiler.compile
CANNOT_LAUNCH = 3


def memory_of(source, target, options):
    """Bytes of shared memory and columns of tensor memory, from Triton's own passes."""
    backend, context, stages = triton.compiler.make_backend(target), ir.context(), {}
    options = backend.parse_options(options)
    ir.load_dialects(context)
    backend.load_dialects(context)
    backend.add_stages(stages, options, source.language)
    codegen = backend.get_codegen_implementation(options)
    module = source.make_ir(target, options, codegen, backend.get_module_map(), context)
    module = stages["ttgir"](stages["ttir"](module, {}), {})
    manager = ir.pass_manager(context)
    if target.backend == "hip":
        passes.convert.add_scf_to_cf(manager)
        amd.passes.ttgpuir.add_allocate_shared_memory(manager)
    else:
        passes.ttgpuir.add_combine_tensor_select_and_if(manager)
        passes.ttgpuir.add_allocate_warp_groups(manager)
        passes.convert.add_scf_to_cf(manager)
        ptx = get_ptx_version_from_options(options, target.arch)
        nvidia.passes.ttgpuir.add_allocate_shared_memory_nv(manager, target.arch, ptx)
        nvidia.passes.ttnvgpuir.add_allocate_tensor_memory(manager)
    manager.run(module, "memory_of")
    return module.get_int_attr("ttg.shared"), module.get_int_attr("ttg.tensor_memory_size") or 0


def code_of(binary):
    """Whether it loads whole vectors, and the bytes that a thread keeps on the stack for want of registers."""
    if "amdgcn" in binary.asm:
        code = binary.asm["amdgcn"]
        stack = re.search(r"private_segment_fixed_size:? (\d+)", code)
        return {"vectorised": bool(re.search(r"load_dwordx[24]", code)), "spilled": int(stack[1])}
    with tempfile.NamedTemporaryFile() as file:
        file.write(binary.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    vectorised = re.search(r"ld\.global[.\w:]*\.v[248]|cp\.async", binary.asm["ptx"])
    return {"vectorised": bool(vectorised), "spilled": int(re.search(r"STACK:(\d+)", usage)[1])}


class Compiled:
    """A kernel whose launch does nothing, unless the card would refuse it."""

    function = packed_metadata = None

    def __init__(self, excess):
        self.excess = excess

    def launch_metadata(self, *arguments):
        return None

    def run(self, *arguments):
        if self.excess:
            raise triton.OutOfResources(*self.excess)


class Driver:
    """CPU tensors claim to be on the current device. `call` describes what is running.

    Each job has its own device for each card, so that it finds no kernel that another job compiled.
    """

    def __init__(self):
        self.utils, self.whole, self.call, self.devices = self, False, {}, {}

    def get_current_device(self):
        return self.devices.setdefault((self.call["card"], self.call["calls"]), len(self.devices))

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget(*CARDS[self.call["card"]][:3])

    def get_device_properties(self, device):
        card = CARDS[list(self.devices)[device][0]]
        return {"multiprocessor_count": 132, "max_shared_mem": card.shared_kib * 1024, "warpSize": card.warp_size}

    def compile(self, source, target, options):
        function, card = source.fn.fn, CARDS[self.call["card"]]
        (shared, columns), threads = memory_of(source, target, options), options["num_warps"] * card.warp_size
        needs = [
            (shared, card.shared_kib * 1024, "shared memory"),
            (columns, TENSOR_MEMORY_COLUMNS, "tensor memory"),
            (threads, MOST_THREADS, "threads"),
        ]
        excess = next((need for need in needs if need[0] > need[1]), None)
        constants = {source.fn.arg_names[at]: value for (at,), value in source.constants.items()}
        found = {"kernel": name_of(function), "shared": shared, "threads": threads, "refused": excess and excess[2]}
        if not excess and self.whole:
            binary = COMPILE(source, target, options)
            assert binary.metadata.shared == shared, (binary.metadata.shared, found)
            found |= code_of(binary)
        print(json.dumps(found | self.call | {"constants": constants}), flush=True)
        return Compiled(excess)

    def install(self):
        triton.runtime.driver.set_active(self)
        triton.compiler.compile = self.compile
        torch.Tensor.get_device = lambda tensor: self.get_current_device()
        torch.cuda.device = contextlib.nullcontext
        importlib.import_module("popcorn.backends.popcorn.routed.products").grouped_mm = empty_grouped_product
        importlib.import_module("popcorn.backends.popcorn.float8.operands").scaled_product = lambda *operands: None


def empty_grouped_product(left, right, ends):
    """torch's own would follow `ends`, which no kernel has written."""
    return left.new_empty(*(() if right.dim() == 3 else ends.shape), left.shape[0], right.shape[-1])


def name_of(function):
    return f"{function.__module__.removeprefix('popcorn.backends.popcorn.')}.{function.__name__}"


def failures(driver, calls, cards, ops):
    for name, backend in OFFERED:
        op = popcorn.KERNELS[name]
        impl = op.definition.named(backend)
        for case in CALLS[calls](op.spec) if name in (ops or [name]) else ():
            if impl.limit_refusals(case):
                continue
            arguments = draw(op.spec, case, torch.device("cpu"))
            for card in (card for card in cards if CARDS[card].has(impl.manifest.min_capability)):
                driver.call = {"card": card, "calls": calls, "tokens": op.spec.tokens(case.dims), "case": str(case)}
                try:
                    Step(op.spec, impl.load(), case, arguments)()
                except triton.TritonError as error:
                    yield driver.call | {"op": name, "failed": str(error)}


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--ops", type=lambda names: names.split(","))
    parser.add_argument("jobs", nargs="+", type=lambda job: job.split(":"))
    given = parser.parse_args()
    driver, failed = Driver(), []
    driver.install()
    for calls, cards, *extent in given.jobs:
        driver.whole = extent == ["whole"]
        failed += failures(driver, calls, list(CARDS) if cards == "all" else cards.split(","), given.ops)
    for each in failed:
        print(json.dumps(each))
    return CANNOT_LAUNCH if failed else 0


if __name__ == "__main__":
    sys.exit(main())
