"""The subprocess that runs kernels, so that a crash, a hang or a poisoned context costs one record."""

import contextlib
import ctypes
import functools
import gc
import os
import signal
import sys
import threading
import time
import warnings
from multiprocessing.connection import Connection

import torch

from popcorn.checks.tasks import Order, Reply
from popcorn.checks.untuned import skip_search
from popcorn.declare import samples
from popcorn.errors import PopcornError
from popcorn.implementations.catalog import definition_of
from popcorn.implementations.user_modules import import_modules
from popcorn.measure.faults import describe, is_out_of_memory
from popcorn.measure.memo import Memo

_KILL_ME_WITH_PARENT = 1  # PR_SET_PDEATHSIG
_WORTH_FREEING = 2**28


def _die_with_parent() -> None:
    """Even a paused or hung worker must not outlive a coordinator that is killed."""
    parent = os.getppid()
    with contextlib.suppress(AttributeError, OSError):
        ctypes.CDLL(None).prctl(_KILL_ME_WITH_PARENT, signal.SIGKILL)

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os.killpg(0, signal.SIGKILL)

    if sys.platform != "linux":
        threading.Thread(target=watch, daemon=True).start()


@functools.cache
def _freeze_imports(backend: str) -> None:
    """A library brings so many objects that each later collection would take a second to walk them."""
    gc.collect()
    gc.freeze()


@functools.lru_cache(1)
def _memo_for(op: str, case: str) -> Memo | None:
    """A job checks one case's implementations in a row. A reference that can be traced is quicker to run again."""
    return None if definition_of(op).spec.empty_results is None else Memo()


def _serve(order: Order, device: torch.device, threads: int) -> Reply:
    task, planned = order.task, order.task.planned
    definition = definition_of(task.op)
    impl = definition.named(task.impl)
    # Checks run side by side; a timing has the machine to itself, as a user's call would.
    torch.set_num_threads(threads if order.passed else 1)
    try:
        impl.load()
        _freeze_imports(impl.backend)
        if task.untuned:
            skip_search(task.untuned)
        arguments = samples.draw(definition.spec, planned.case, device)
        if order.passed:
            _memo_for.cache_clear()
            record = definition.time(order.passed, arguments, device)
        else:
            memo = _memo_for(task.op, repr(planned.case))
            record = definition.check(impl, planned.case, arguments, device, planned.thorough, memo)
        del arguments
    except PopcornError as error:
        return Reply(problem=str(error))
    except Exception as error:
        record = definition.record(
            impl, planned.case, device, "oom" if is_out_of_memory(error) else "crash", describe(error)
        )
    return Reply(record, spent=record.status == "oom" or not _healthy(device, task.memory >= _WORTH_FREEING))


def _healthy(device: torch.device, free_memory: bool) -> bool:
    if device.type != "cuda":
        return True
    try:
        torch.cuda.synchronize()
        if free_memory:
            if torch.cuda.memory_allocated() >= _WORTH_FREEING:
                gc.collect()
            torch.cuda.empty_cache()
    except RuntimeError:
        return False
    return True


def main() -> None:
    _die_with_parent()
    warnings.simplefilter("ignore")
    connection = Connection(int(sys.argv[1]))
    device, modules = connection.recv()
    import_modules(modules)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    else:
        # A tensor made on cpu:1 says that it is on cpu, and the judge compares devices.
        device = torch.device(device.type)
    threads = torch.get_num_threads()
    connection.send(Reply())
    with contextlib.suppress(EOFError, BrokenPipeError, ConnectionResetError):
        while True:
            connection.send(_serve(connection.recv(), device, threads))
