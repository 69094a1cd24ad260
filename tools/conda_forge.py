"""Installs programs from conda-forge under `.envs/`, without root."""

import asyncio
import os
import subprocess
import sys
from pathlib import Path

from environments import ENVS, ROOT, ensure


def install(name: str, *packages: str) -> Path:
    """Their folder. Raises CalledProcessError if they cannot be had."""
    prefix = ENVS / name
    stamp, wanted = prefix / "complete", " ".join([str(prefix), *packages])
    if not (stamp.exists() and stamp.read_text() == wanted):
        print(f"Installing {packages[0]} from conda-forge into {prefix.relative_to(ROOT)}", flush=True)
        subprocess.run([ensure("tools"), __file__, prefix, *packages], capture_output=True, text=True, check=True)
        stamp.write_text(wanted)
    return prefix


async def _install(prefix: str, *packages: str) -> None:
    import rattler

    found = await rattler.solve(["conda-forge"], packages, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(found, prefix, execute_link_scripts=True, show_progress=False)


if __name__ == "__main__":
    try:
        asyncio.run(_install(*sys.argv[1:]))
    except Exception as error:
        print(" ".join(str(error).split()), file=sys.stderr, flush=True)
        os._exit(1)
    # rattler's threads can crash an interpreter that shuts down.
    os._exit(0)
