"""The launch path that all kernels share: it keeps each compiled kernel and skips Triton's per-call binding.

A kernel takes its tensors first. Its parameters say what Triton specialises on, and so what goes in a key:
  `*_ptr`             a tensor or None: its dtype and 16-byte alignment
  `tl.constexpr`      its value
  `tl.int64`          nothing: a count that changes from call to call
  `tl.float32`        nothing
  any other integer   whether it is 1, whether 16 divides it, and whether it fits 32 bits

A kernel that loads ahead takes the depth of its pipeline last, as `STAGES`.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

# How each Triton release's compiled launcher takes its arguments, after the grid, the stream and the function.
_ONE_FOR_EACH_KERNEL = "_cooperative, _pdl, None, None, _metadata, None, None, None, {arguments}"
_SHARED = "_cooperative, _pdl, _metadata, None, None, None, None, None, _annotations, _signature, ({arguments},)"
_CONVENTIONS = {"3.6": _ONE_FOR_EACH_KERNEL, "3.7": _SHARED, "3.8": _SHARED, "3.9": _SHARED}
_CONVENTION = _CONVENTIONS.get(".".join(triton.__version__.split(".")[:2]))
# How many shapes' plans a launcher keeps.
MOST_PLANS = 512
# Clear in a small non-negative multiple of 16, which is the usual stride.
_UNUSUAL_BITS = ~0x7FFFFFF0

_TEMPLATE = """\
def plan(_programs, _warps, {scalars}):
    return _variants((_warps, {scalar_key}), {{}}), _programs, _warps, ({scalars},)

def run(_plan, {tensors}):
    _kept, _programs, _warps, _scalars = _plan
    _device = {first}.get_device()
    {addresses}
    _key = (_device, {dtypes}, ({any_address}) & 15 and _alignments({each_address}))
    _handle = _kept.get(_key)
    if _handle is None or (_several_devices and _device != _current_device()):
        return _ordinary(_plan, _key, ({tensors},))
    _run, _function, _cooperative, _pdl, _metadata, _annotations, _signature, _ = _handle
    if _programs:
        _run(_programs, 1, 1, _current_stream(_device), _function, {call})

def launch(_programs, _warps, {tensors}, {scalars}):
    run(plan(_programs, _warps, {scalars}), {tensors})
"""

# The compiled variants for these scalars, the grid, the warps, and the scalars.
Plan = tuple[dict[Any, Any], int, int, tuple[Any, ...]]


def _integer_class(value: int) -> tuple[bool, bool, bool]:
    return value == 1, value % 16 == 0, -(2**31) <= value < 2**31


def _alignments(*addresses: int) -> tuple[bool, ...]:
    return tuple(address % 16 == 0 for address in addresses)


class Kernel:
    """`launch(programs, warps, *tensors, *scalars)` runs a one-axis grid on the first tensor's device and stream.

    It is `run(plan(programs, warps, *scalars), *tensors)`, and a hot caller keeps the plan.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        annotations = {name: p.annotation for name, p in inspect.signature(function).parameters.items()}
        # Triton would read `int` as "always 32 bits".
        function.__annotations__ = {name: kind for name, kind in annotations.items() if kind is not int}
        self.jit = triton.jit(
            function, do_not_specialize=[name for name in annotations if annotations[name] is tl.int64]
        )
        self.pipelined = list(annotations)[-1] == "STAGES"
        self.variants: dict[Any, dict[Any, Any]] = {}
        namespace: dict[str, Any] = {
            "_variants": self.variants.setdefault,
            "_ordinary": self._ordinary,
            "_integer_class": _integer_class,
            "_alignments": _alignments,
            "_several_devices": torch.cuda.device_count() > 1,
            "_current_device": getattr(torch._C, "_cuda_getDevice", None),
            "_current_stream": getattr(torch._C, "_cuda_getCurrentRawStream", None),
        }
        exec(_source(annotations), namespace)
        self.plan: Callable[..., Plan] = namespace["plan"]
        self.run: Callable[..., None] = namespace["run"]
        self.launch: Callable[..., None] = namespace["launch"]

    def _ordinary(self, plan: Plan, key: tuple[Any, ...], tensors: tuple[Any, ...]) -> None:
        """Triton's own launch: for a new key, another device, the interpreter, or a release we do not know."""
        kept, programs, warps, scalars = plan
        if not programs:
            return
        if key[0] < 0:
            import numpy

            # Masked lanes overflow harmlessly, as they do on a GPU.
            with numpy.errstate(all="ignore"):
                self.jit[(programs,)](*tensors, *scalars, num_warps=warps)
            return
        with torch.cuda.device(key[0]):
            compiled = self._launch_what_fits(programs, warps, *tensors, *scalars)
        if handle := lean_handle(compiled):
            kept[key] = handle

    def _launch_what_fits(self, programs: int, warps: int, *arguments: Any) -> Any:
        """Only the compiler knows how much shared memory a pipeline takes, and a shallower one computes the same."""
        try:
            return self.jit[(programs,)](*arguments, num_warps=warps)
        except triton.OutOfResources:
            if not self.pipelined or arguments[-1] == 1:
                raise
        return self._launch_what_fits(programs, warps, *arguments[:-1], arguments[-1] - 1)


def _source(annotations: dict[str, Any]) -> str:
    """An absent tensor is compiled in as a constant, so the launcher ignores the 0 that stands for it."""
    first, *others = tensors = [name for name in annotations if name.endswith("_ptr")]
    scalars = list(annotations)[len(tensors) :]
    keyed = [name for name in scalars if annotations[name] is not tl.int64 and annotations[name] is not tl.float32]
    integer = f"{{0}} & {_UNUSUAL_BITS} and _integer_class({{0}})"
    return _TEMPLATE.format(
        first=first,
        tensors=", ".join(tensors),
        scalars=", ".join(scalars),
        addresses="; ".join(f"_{name} = 0 if {name} is None else {name}.data_ptr()" for name in tensors),
        dtypes=", ".join([f"{first}.dtype", *(f"{name} is None or {name}.dtype" for name in others)]),
        any_address=" | ".join(f"_{name}" for name in tensors),
        each_address=", ".join(f"_{name}" for name in tensors),
        scalar_key=", ".join(name if annotations[name] is tl.constexpr else integer.format(name) for name in keyed),
        call=(_CONVENTION or "").format(arguments=", ".join([*(f"_{name}" for name in tensors), "*_scalars"])),
    )


def lean_handle(compiled: Any) -> tuple[Any, ...] | None:
    launcher = getattr(compiled, "run", None)
    scratch = [getattr(launcher, name, None) for name in ("global_scratch_size", "profile_scratch_size")]
    if _CONVENTION is None or launcher is None or torch.version.hip or scratch != [0, 0]:
        return None
    # Triton's race detector adds arguments of its own.
    if getattr(launcher, "gsan_enabled", False):
        return None
    flags = (launcher.launch_cooperative_grid, launcher.launch_pdl)
    typed = (getattr(launcher, "arg_annotations", None), getattr(launcher, "kernel_signature", None))
    return launcher.launch, compiled.function, *flags, compiled.packed_metadata, *typed, compiled
