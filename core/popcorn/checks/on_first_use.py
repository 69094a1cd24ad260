"""Runs the checks that a waiting call needs: in workers, one process of a host at a time, within a time limit."""

import contextlib
import os
import platform
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from filelock import FileLock, Timeout

from popcorn.checks.pool import CONTEXT_BYTES, DeviceGroup, usable_cores, work
from popcorn.checks.process import KILLED
from popcorn.checks.tasks import Job, Task
from popcorn.errors import PopcornError
from popcorn.evidence.environment import environment_of
from popcorn.evidence.record import Record
from popcorn.evidence.store import local_root

# Other ranks wait for this one at their next collective, and NCCL gives up after 600.
MOST_SECONDS, CHECK_SECONDS = 400.0, 200.0
_MOST_WORKERS, _HOST_BYTES_A_WORKER = 12, 2**32


class CannotCheck(PopcornError):
    """No check can run in this process."""


@dataclass
class Round:
    """`unchecked` says, by op and implementation, why some have no verdict."""

    records: list[Record] = field(default_factory=list)
    unchecked: dict[tuple[str, str], str] = field(default_factory=dict)


@contextlib.contextmanager
def turn_to_check(deadline: float) -> Iterator[None]:
    """The others on this host wait here, and then find the records."""
    root = Path(local_root())
    lock = FileLock(root / "locks" / f"first-use-{platform.node()}")
    try:
        for folder in (root / "records", root / "locks"):
            folder.mkdir(parents=True, exist_ok=True)
            if not os.access(folder, os.W_OK):
                raise PermissionError(0, "Permission denied")
        lock.acquire(timeout=max(0.0, deadline - time.monotonic()))
    except Timeout:
        raise CannotCheck("another process has been checking for too long") from None
    except (OSError, NotImplementedError) as error:
        cause = getattr(error, "strerror", None) or error
        raise CannotCheck(f"{root} cannot be written ({cause}): set POPCORN_CACHE_DIR to a folder that can") from None
    try:
        yield
    finally:
        lock.release()


def check(jobs: Sequence[Job], device: torch.device, deadline: float, store: Callable[[Record], None]) -> Round:
    """Each job has one implementation's tasks. The workers are gone, and their memory free, when it returns."""
    if os.name != "posix":
        raise CannotCheck("the workers need Linux or macOS: `popcorn.tune(step)` checks in this process")
    done, spare = Round(), spare_bytes(device) - CONTEXT_BYTES
    fitting = [job for job in jobs if max(task.memory for task in job.tasks) <= spare]
    done.unchecked = {_subject(job.tasks[0]): "the GPU has no spare memory" for job in jobs if job not in fitting}
    if not fitting:
        return done
    host_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    room = min(host_bytes // _HOST_BYTES_A_WORKER, spare // (2 * CONTEXT_BYTES))
    workers = max(1, min(len(fitting), usable_cores(), _MOST_WORKERS, room))
    outcomes = work([(DeviceGroup([device], fitting), [workers])], (), CHECK_SECONDS, deadline - time.monotonic())
    try:
        with contextlib.closing(outcomes), _progress(len(fitting), device, done):
            for task, record, _, problem in outcomes:
                if record is None or record.status == "oom" or record.reason.startswith(KILLED):
                    # None of these says anything of the kernel, so a later process tries again.
                    done.unchecked[_subject(task)] = record.reason if record else problem
                else:
                    store(record)
                    done.records.append(record)
    except (PopcornError, OSError) as error:
        raise CannotCheck(str(error)) from error
    return done


def spare_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return sys.maxsize
    torch.cuda.empty_cache()
    return int(0.9 * torch.cuda.mem_get_info(device)[0])


def _subject(task: Task) -> tuple[str, str]:
    return task.op, task.impl


@contextlib.contextmanager
def _progress(kernels: int, device: torch.device, done: Round) -> Iterator[None]:
    started, what = time.monotonic(), f"{kernels} kernel{'s' * (kernels > 1)} on {environment_of(device).device}"
    print(f"popcorn: checking {what}, once for this machine...", end="", file=sys.stderr, flush=True)
    try:
        yield
    finally:
        passed = sum(record.status == "pass" for record in done.records)
        print(f" {passed} of {len(done.records)} checks passed in {time.monotonic() - started:.0f} s", file=sys.stderr)
