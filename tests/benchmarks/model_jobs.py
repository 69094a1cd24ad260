"""Runs each variant in a child process. The children warm up side by side, and are then timed one at a time."""

import contextlib
import gc
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import wait
from unittest import mock

import torch
from model_training import release_memory, train, warm_up
from model_variants import VARIANTS

# Each child starts with these empty, so that no variant finds a new length already compiled by another.
CACHES = ("POPCORN_CACHE_DIR", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH")
PAUSE = "pause"


class Child:
    """Runs `work(connection, *arguments)`. What that sends is gathered in `result`, and so is any way that it fails."""

    def __init__(self, start_method, work, *arguments):
        context = multiprocessing.get_context(start_method)
        self.result, self.ended = {}, False
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_guarded, args=(theirs, work, *arguments))
        self.process.start()
        self.started = time.monotonic()
        theirs.close()

    def wait(self, timeout):
        """Until it pauses or ends, or `timeout` seconds after it was last set going."""
        try:
            while not self.ended:
                if not self.connection.poll(max(0, self.started + timeout - time.monotonic())):
                    self._fail("timeout", f"no answer after {timeout:g} s")
                elif (message := self.connection.recv()) == PAUSE:
                    return
                elif "failure" in message:
                    self._fail(*message["failure"])
                else:
                    self.result |= message
        except (EOFError, OSError):
            self.process.join(5)
            self._fail("crash", f"its process ended with code {self.process.exitcode}")

    def resume(self):
        self.started = time.monotonic()
        # If it has died, `wait` says so.
        with contextlib.suppress(OSError):
            self.connection.send(None)

    def stop(self):
        self.ended = True
        self.process.kill()

    def _fail(self, status, error):
        # Timings that came before a failure, in the profiler say, still stand.
        self.result = {"status": status} | self.result | {"error": error}
        self.stop()
        self.process.join(30)


def _guarded(connection, work, *arguments):
    try:
        work(connection, *arguments)
        connection.send(PAUSE)
    except Exception as error:
        status = "out of memory" if _is_out_of_memory(error) else "crash"
        connection.send({"failure": (status, traceback.format_exc()[-4000:])})


def _is_out_of_memory(error):
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "out of memory" in str(error)


def describe_device(connection, device):
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        connection.send({"card": gpu.name, "memory_gib": gpu.total_memory / 2**30})
    else:
        connection.send({"card": "CPU"})


def measure(connection, workload, variant_name, profiles, device, library_folder, caches):
    started = time.perf_counter()
    folder = tempfile.mkdtemp(dir=caches)
    os.environ.update({name: f"{folder}/{name}" for name in CACHES})
    variant = VARIANTS[variant_name](workload, library_folder)
    try:
        warm_up(variant, device)
    except Exception as error:
        # The others may have taken the memory. Then the very first step compiles what is left.
        if not _is_out_of_memory(error):
            raise
        connection.send({"warm_up_cut_short": True})
    release_memory()
    # A full collection over all that is imported would take as long as a step.
    gc.freeze()
    connection.send({"warm_up_s": time.perf_counter() - started})
    connection.send(PAUSE)
    if connection not in wait([connection, multiprocessing.parent_process().sentinel]):
        sys.exit("the benchmark was killed")
    train(variant, device, lambda **found: connection.send(found), profiles)
    # The next child starts without waiting for this one to exit.
    release_memory()


def _start(start_method, job):
    _, variant_name, _, _, library_folder, _ = job
    if not VARIANTS[variant_name].starts_fresh:
        return Child(start_method, measure, *job)
    # A spawned child is given its parent's path.
    with mock.patch.object(sys, "path", [str(library_folder), *sys.path]):
        return Child("spawn", measure, *job)


def in_turns(start_method, jobs, at_once, timeout):
    """Yields the result of each job, which is the arguments of `measure`, in order."""
    # Otherwise each child's first collection would copy the parent's whole heap.
    gc.freeze()
    for first in range(0, len(jobs), at_once):
        with contextlib.ExitStack() as cleanup:
            children = []
            for job in jobs[first : first + at_once]:
                children.append(_start(start_method, job))
                cleanup.callback(children[-1].stop)
            for child in children:
                child.wait(timeout)
            for child in children:
                child.resume()
                child.wait(timeout)
                child.stop()
                yield child.result | {"turn_s": time.monotonic() - child.started}
