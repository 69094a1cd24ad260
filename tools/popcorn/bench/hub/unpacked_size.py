"""A script that unpacks the Parquet files named on its input, with little memory, and prints each one's size.

A few kilobytes can unpack to gigabytes, and a file's own account of its size can lie. It runs apart from the package,
so that such a file costs only this process.
"""

import contextlib
import json
import sys
from pathlib import Path

import pyarrow.parquet as pq

ROOM_BYTES = 2**29
TOO_LARGE, DAMAGED = 2**62, -1


def _limit_memory() -> None:
    """Only Linux enforces a limit."""
    with contextlib.suppress(ImportError, OSError, ValueError):
        import resource

        most = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + ROOM_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (most, most))


def _unpacked_size(path: str) -> int:
    size = 0
    try:
        for batch in pq.ParquetFile(path, pre_buffer=False).iter_batches(1024, use_threads=False):
            if (size := size + batch.nbytes) > ROOM_BYTES:
                break
    except MemoryError:
        return TOO_LARGE
    except Exception:
        return DAMAGED
    return size


if __name__ == "__main__":
    paths = json.load(sys.stdin)
    _limit_memory()
    print("ready", flush=True)
    for path in paths:
        print(_unpacked_size(path), flush=True)
