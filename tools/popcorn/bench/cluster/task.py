"""What one job of the array runs."""

import os
from pathlib import Path

from popcorn.bench.cli import main
from popcorn.bench.terminal import Exit
from popcorn.evidence.files import write_atomically


def run_shard(cwd: str, command: list[str], receipt: Path) -> None:
    """A kernel that fails is a result. Anything else that goes wrong ends the job as failed."""
    os.chdir(cwd)
    if (code := main(command)) not in (Exit.OK, Exit.FAILED):
        raise SystemExit(code)
    write_atomically(receipt, b"")
