"""Every use that core makes of torch's private API. Each was seen on torch 2.5, 2.11, 2.13 and 2.14."""

import contextlib
import importlib
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._C._profiler import ProfilerConfig, ProfilerState, _ExperimentalConfig
from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
from torch._subclasses.fake_tensor import unset_fake_temporarily as unset_fake_temporarily
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

_autograd: Any = torch._C._autograd


class _HookStack(threading.local):
    def __init__(self) -> None:
        self.hooks: list[tuple[Any, Any] | None] = [None]


def _watch_saving_hooks() -> Callable[[bool], tuple[Any, Any] | None]:
    """Keeps a copy of torch's stack, without which a checkpoint's recomputation could run another kernel."""
    push, pop = _autograd._push_saved_tensors_default_hooks, _autograd._pop_saved_tensors_default_hooks
    stack = _HookStack()

    def pushing(pack: Any, unpack: Any) -> None:
        push(pack, unpack)
        stack.hooks.append((pack, unpack))

    def popping() -> None:
        pop()
        # Hooks that were pushed before the watch began are not in the copy.
        if stack.hooks[-1] is not None:
            stack.hooks.pop()

    _autograd._push_saved_tensors_default_hooks, _autograd._pop_saved_tensors_default_hooks = pushing, popping
    return lambda ignore_is_tracing: stack.hooks[-1]


any_autocast = torch._C._is_any_autocast_enabled
deterministic = torch._C._get_deterministic_algorithms
functorch_active = torch._C._are_functorch_transforms_active
jit_tracing = torch._C._is_tracing
profiler_running = _autograd._profiler_enabled
# The node whose backward this thread is in, or None.
running_node = torch._C._current_autograd_node
spin_gpu = torch.cuda._sleep
# Takes `ignore_is_tracing`, and gives the innermost pack and unpack hooks. Before 2.8, torch cannot say.
SHOWS_SAVING_HOOKS = hasattr(_autograd, "_top_saved_tensors_default_hooks")
saving_hooks: Any = _autograd._top_saved_tensors_default_hooks if SHOWS_SAVING_HOOKS else _watch_saving_hooks()
# For generated code that has torch's `forward_ad` as `_forward_ad`, and cannot afford a call.
DUAL_LEVEL_SOURCE = "_forward_ad._current_level"


def abandon_pool(device: int, pool: Any) -> None:
    """For a capture that broke. Its pool may be left open, and while one is, the allocator frees nothing."""
    allocator: Any = torch._C
    # The first raises if torch has closed it.
    with contextlib.suppress(RuntimeError):
        allocator._cuda_endAllocateToPool(device, pool)
        allocator._cuda_releasePool(device, pool)


def transformed() -> bool:
    """Under torch.func or forward-mode differentiation."""
    return functorch_active() or forward_ad._current_level >= 0


def custom_op_definitions() -> dict[str, Any]:
    """What `torch.library.custom_op` has made, by "namespace::name"."""
    return dict(importlib.import_module("torch._library.custom_ops").OPDEFS)


def write_count(tensor: Tensor) -> int:
    return tensor._version


def watch_for_writes(tensor: Tensor) -> bool:
    """Marks its memory as copy-on-write, if torch can. With no other owner, a write clears the mark and copies nothing.

    Asking for its address does too. On a GPU, the `_foreach` kernels and the fused optimisers write and leave the mark.
    """
    try:
        torch._lazy_clone(tensor.detach())
    except RuntimeError:
        return False
    return True


def is_unwritten(tensor: Tensor) -> bool:
    """Since `watch_for_writes`."""
    return bool(torch._C._is_cow_tensor(tensor))  # type: ignore[attr-defined]


def scaled_product(a: Tensor, b: Tensor, scales: tuple[Tensor, Tensor], bias: Any, fast: bool, out: Tensor) -> None:
    """Of float8s: `a` by rows, `b` by columns, with a dense column and a dense row of float32 scales, or one each.

    16 must divide both sizes of `b`. A `fast` sum stays in the tensor cores, which keep fewer bits than float32.
    """
    torch._scaled_mm(a, b, *scales, bias, out_dtype=out.dtype, use_fast_accum=fast, out=out)


def example_of(number: Any) -> Any:
    """The value that a symbol has in the call that is being traced. None if it depends on data."""
    return number if isinstance(number, int) else number.node.hint


def checkpoint_frame(pack_hook: Any) -> tuple[Any, bool]:
    """What a checkpoint's passes share, which each one's pack hook closes over; and whether this one recomputes."""
    hook = inspect.unwrap(pack_hook)
    cells = dict(zip(hook.__code__.co_freevars, hook.__closure__ or (), strict=True))
    if "target_frame_ref" in cells:
        return cells["target_frame_ref"].cell_contents(), True
    return cells["frame"].cell_contents if "frame" in cells else None, False


def host_allocations(work: Callable[[], Any]) -> list[int]:
    """The bytes that it takes and frees on a CPU, in order. The legacy profiler starts at once and prints nothing."""
    config = ProfilerConfig(ProfilerState.CPU, False, True, False, False, False, _ExperimentalConfig())
    _autograd._enable_profiler_legacy(config)
    try:
        result = work()
    finally:
        threads = _autograd._disable_profiler_legacy()
    del result
    events = sorted((event for thread in threads for event in thread), key=lambda event: event.start_us())
    return [event.cpu_memory_usage() for event in events if event.kind() == "memory_alloc"]


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """Keeps work out of the graph that torch.export is recording."""
    from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

    with torch._C.DisableTorchFunction(), disable_proxy_modes_tracing():
        yield


def dynamo_comptime() -> Any:
    """Importing Dynamo takes a second, so only compiled code asks for it."""
    return importlib.import_module("torch._dynamo.comptime").comptime
