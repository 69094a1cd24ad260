"""Compiles, with no GPU, every kernel that a set of calls would launch. Run as a script, outside the interpreter.

python ahead_of_time.py usual|checks|worst|sweep|lengths|attention|experts CAPABILITY ...

`usual` and `checks` compile a model's calls and the check cases whole. `worst` and `sweep` stop once shared memory is
laid out, and take the tiles and dtypes that need the most of it, or all. A kernel that needs too much is an error.
`lengths` stops there too, and makes a training step's calls at many lengths. `attention` does so for the kernels
that `usual`, `worst` and `lengths` leave out, at the widest head, and `experts` for that op's.
"""

import gc
import inspect
import itertools
import json
import re
import sys

import torch
import triton
import triton.language as tl
from triton._C.libtriton import ir, nvidia, passes
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptx_version_from_options
from triton.compiler import ASTSource, make_backend

import popcorn
from popcorn.backends.popcorn import MANIFEST, configs, launch
from popcorn.declare.plan import check_cases, dims_for, usual_case
from popcorn.declare.samples import draw
from popcorn.measure.timer import Step

# The shared memory that one block may ask for.
LIMIT_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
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


def shared_bytes(source, target, warps):
    """Triton's own passes, up to the one that lays shared memory out. The rest take most of a compile's time."""
    backend, context, stages = make_backend(target), ir.context(), {}
    options = backend.parse_options({"num_warps": warps})
    ir.load_dialects(context)
    backend.load_dialects(context)
    backend.add_stages(stages, options, source.language)
    codegen = backend.get_codegen_implementation(options)
    module = source.make_ir(target, options, codegen, backend.get_module_map(), context)
    module = stages["ttgir"](stages["ttir"](module, {}), {})
    manager, ptx = ir.pass_manager(context), get_ptx_version_from_options(options, target.arch)
    passes.ttgpuir.add_allocate_warp_groups(manager)
    passes.convert.add_scf_to_cf(manager)
    nvidia.passes.ttgpuir.add_allocate_shared_memory_nv(manager, target.arch, ptx)
    manager.run(module, "shared_bytes")
    return module.get_int_attr("ttg.shared")


def compile_instead(kernel, plan, key, tensors):
    kept, _, warps, scalars = plan
    key = (capability, id(kept), key)
    if key in compiled:
        return
    source, target = source_of(kernel, (*tensors, *scalars)), GPUTarget("cuda", capability, 32)
    found = compiled[key] = {"kernel": name_of(kernel), "arch": capability, "case": str(case)}
    found["tokens"] = op.spec.tokens(case.dims)
    found["shared"] = shared_bytes(source, target, warps)
    # Attention's tiles are not cut to a GPU beforehand, so their launch is refused and tried again.
    if found["kernel"].startswith("flash") and found["shared"] > LIMIT_KIB[capability] * 1024 and scalars[-1] > 1:
        del compiled[key]
        return compile_instead(kernel, (*plan[:3], (*scalars[:-1], scalars[-1] - 1)), key[2], tensors)
    if calls in ("usual", "checks"):
        binary = triton.compile(source, target, {"num_warps": warps})
        assert binary.asm["cubin"] and binary.metadata.shared == found["shared"], (binary.metadata.shared, found)
        found["vectorised"] = bool(re.search(r"ld\.global[.\w:]*\.v[248]|cp\.async", binary.asm["ptx"]))


def usual(spec):
    model = {name: min(size, 4096) if name != "vocab" else 1001 for name, size in spec.sizes.models[0].items()}
    # An MLP's weights are drawn here, on a CPU.
    model = {name: min(size, 256) for name, size in model.items()} if "intermediate" in model else model
    dims = dims_for(spec, 4, model)
    wide = [usual_case(spec, dims | {spec.widths[0]: 40000}, "float32", True)] if len(spec.dims) == 2 else []
    return [usual_case(spec, dims, "bfloat16", True), *wide]


def checks(spec):
    return [item.case for item in check_cases(spec, "cuda") if item.thorough]


def sizes(spec, every):
    """The widest tiles, or one size for each tile."""
    if "intermediate" in spec.dims:
        fixed = {"hidden": 256, "intermediate": 256, "experts": 2, "top_k": 2}
        return [dims_for(spec, tokens, fixed) for tokens in ((4, 64, 600) if every else (600,))]
    if "vocab" in spec.dims:
        counts = (4, configs.LOSS_FEW_ROWS) if every else (4,)
        return [dims_for(spec, tokens, {"hidden": 16, "vocab": 32768}) for tokens in counts]
    if "head_dim" in spec.dims or "channels" in spec.dims:
        return [dims_for(spec, 4, model) for model in spec.sizes.models[: None if every else 1]]
    widest = {"softmax": [32768], "swiglu": [4096], "geglu": [4096]}.get(spec.name, [6144, 40000])
    widths = [*configs.SOFTMAX, 40000] if every and spec.name not in ("swiglu", "geglu") else widest
    return [dims_for(spec, 4, {spec.widths[0]: width}) for width in widths]


def mixes(spec, every):
    """Dtypes for the first tensor, the other activations and the parameters. float16 needs what bfloat16 does."""
    if every:
        return list(itertools.product(("bfloat16", "float32"), repeat=3))
    return [("bfloat16", "bfloat16", "float32"), ("float32",) * 3]


def demanding(spec, every):
    optional = [param.name for param in spec.tensors if param.optional]
    for dims, mix, present in itertools.product(sizes(spec, every), mixes(spec, every), (True, False)[: 1 + every]):
        case = usual_case(spec, dims, "float32", True, dict.fromkeys(optional, present))
        floats = [param for param in spec.present(case) if param.floating]
        dtypes = {param.name: mix[1 if spec.has_length(param) else 2] for param in floats} | {floats[0].name: mix[0]}
        autocast = "bfloat16" if spec.follows_autocast and mix[0] == "bfloat16" else None
        yield case._replace(dtypes=case.dtypes | dtypes, autocast=autocast)


def lengths(spec):
    """One token, and counts on both sides of every multiple that Triton or a tile could notice."""
    heads = ("linear_cross_entropy", "linear_logprobs")
    if spec.name not in ("rms_norm", "add_rms_norm", "rope", "swiglu", "geglu", *heads):
        return []
    model = {name: min(size, 256) for name, size in spec.sizes.models[1].items()}
    counts = (48, 1, 2, 15, 16, 17, 33, 127, 128, 511, 513, 1000, 2051)
    return [usual_case(spec, dims_for(spec, tokens, model), "bfloat16", True) for tokens in counts]


def attention(spec, every=False):
    """A window, another length and other heads need no other kernel. A soft cap does, of the same shared memory."""
    if not (every or spec.name == "attn_varlen"):
        return
    calls = [(48, 2, None), (17, 1, 1), (2051, 3, 16)]
    for width, (tokens, group, window) in itertools.product(configs.ATTENTION if every else [256], calls):
        dims = dims_for(spec, tokens, {"q_heads": group, "kv_heads": 1, "head_dim": width})
        yield usual_case(spec, dims, "bfloat16", True, {"causal": window != 1, "window_size": window})


def experts(spec):
    """With biases and a clamp, at lengths on both sides of a tile's height."""
    changes = {"gate_up_bias": True, "down_bias": True, "interleaved": True, "limit": 7.0}
    for tokens, top_k in [(48, 2), (1, 1), (17, 3), (2051, 16)]:
        dims = dims_for(spec, tokens, {"hidden": 256, "intermediate": 256, "experts": 16, "top_k": top_k})
        yield usual_case(spec, dims, "bfloat16", True, changes)


CALLS = {
    "experts": experts,
    "attention": attention,
    "lengths": lengths,
    "usual": usual,
    "checks": checks,
    "worst": lambda spec: demanding(spec, every=False),
    "sweep": lambda spec: attention(spec, True) if "window_size" in spec.positional else demanding(spec, every=True),
}

if __name__ == "__main__":
    calls, *capabilities = sys.argv[1:]
    launch.Kernel._ordinary = compile_instead
    configs.capacity = lambda device: (132, LIMIT_KIB[capability] * 1024)
    # The kernels take both when they are imported.
    from popcorn.backends.popcorn import norm

    variants = {"attention": ["triton"], "sweep": [None, "triton"], "checks": [None, "triton"]}.get(calls, [None])
    adapters = [adapter for adapter in MANIFEST.adapters if not adapter.plain_torch and adapter.variant in variants]
    if calls not in ("sweep", "checks"):
        adapters = [adapter for adapter in adapters if (adapter.op == "experts") == (calls == "experts")]
    for capability, adapter in itertools.product(map(int, capabilities), adapters):  # noqa: B007 - read above
        op = popcorn.KERNELS[adapter.op]
        impl = op.definition.named(f"popcorn:{adapter.variant}" if adapter.variant else "popcorn")
        norm.backward_plans.cache_clear()
        configs.attention_tiles.cache_clear()
        for case in (case for case in CALLS[calls](op.spec) if not impl.limit_refusals(case)):
            Step(op.spec, impl.load(), case, draw(op.spec, case, torch.device("cpu")))()
    declared = [name_of(each) for each in gc.get_objects() if type(each) is launch.Kernel]
    print(json.dumps([declared, list(compiled.values())]))
    too_large = [str(each) for each in compiled.values() if each["shared"] > LIMIT_KIB[each["arch"]] * 1024]
    sys.exit("\n".join(["These need too much shared memory:", *too_large]) if too_large else 0)
