"""Compiles, with no GPU, every kernel that a set of calls would launch. Run as a script, outside the interpreter."""

import gc
import inspect
import json
import re
import sys

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

import popcorn
from popcorn.backends.popcorn import MANIFEST, configs, launch
from popcorn.declare.plan import check_cases, dims_for, usual_case
from popcorn.declare.samples import draw
from popcorn.measure.timer import Step

POINTERS = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32", "int64": "i64", "int32": "i32", "bool": "u1"}
compiled = {}


def source_of(kernel, arguments):
    signature, constants, hints = {}, {}, {}
    parameters = inspect.signature(kernel.jit.fn).parameters.values()
    for place, (parameter, value) in enumerate(zip(parameters, arguments, strict=True)):
        name, annotation = parameter.name, parameter.annotation
        if annotation is tl.constexpr or value is None or (annotation is parameter.empty and value == 1):
            signature[name], constants[name] = "constexpr", value
        elif annotation in (tl.int64, tl.float32):
            signature[name] = "i64" if annotation is tl.int64 else "fp32"
        else:
            tensor = isinstance(value, torch.Tensor)
            signature[name] = "*" + POINTERS[str(value.dtype)[6:]] if tensor else "i32"
            if (value.data_ptr() if tensor else value) % 16 == 0:
                hints[place,] = [["tt.divisibility", 16]]
    return ASTSource(kernel.jit, signature, constants, hints)


def name_of(kernel):
    return f"{kernel.jit.fn.__module__.rpartition('.')[2]}.{kernel.jit.fn.__name__}"


def compile_instead(kernel, plan, key, tensors):
    kept, _, warps, scalars = plan
    key, arguments = (id(kept), key), (*tensors, *scalars)
    if (kernel, key) not in compiled:
        target = GPUTarget("cuda", int(sys.argv[1]), 32)
        binary = triton.compile(source_of(kernel, arguments), target, {"num_warps": warps})
        compiled[kernel, key] = {
            "kernel": name_of(kernel),
            "bytes": len(binary.asm["cubin"]),
            "shared": binary.metadata.shared,
            "vectorised": bool(re.search(r"ld\.global[.\w:]*\.v[248]|cp\.async", binary.asm["ptx"])),
        }


def cases_of(spec, everything):
    if everything:
        return [item.case for item in check_cases(spec, "cuda") if item.thorough]
    model = {name: min(size, 4096) if name != "vocab" else 1001 for name, size in spec.sizes.models[0].items()}
    # An MLP's weights are drawn here, on a CPU.
    model = {name: min(size, 256) for name, size in model.items()} if "intermediate" in model else model
    dims = dims_for(spec, 4, model)
    wide = [usual_case(spec, dims | {spec.widths[0]: 40000}, "float32", True)] if len(spec.dims) == 2 else []
    return [usual_case(spec, dims, "bfloat16", True), *wide]


if __name__ == "__main__":
    launch.Kernel._ordinary = compile_instead
    configs.capacity = lambda device: (132, (164 if sys.argv[1] == "80" else 228) * 1024)
    for op in (popcorn.KERNELS[adapter.op] for adapter in MANIFEST.adapters if not adapter.plain_torch):
        for case in cases_of(op.spec, everything=len(sys.argv) > 2):
            Step(op.spec, op.subject.named("popcorn").load(), case, draw(op.spec, case, torch.device("cpu")))()
    declared = [name_of(each) for each in gc.get_objects() if type(each) is launch.Kernel]
    print(json.dumps([declared, list(compiled.values())]))
