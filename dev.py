"""Sets up what a task needs under .envs/, then runs it. Needs only Python 3.11 or later.

python dev.py demo        check and time a few ops here, show the winners, and make a dispatched call
python dev.py check       lint, types, the Bazel tests, and installs from the wheel and from git
python dev.py popcorn ... the command line, from this checkout
python dev.py nox ...     any other task; `nox -l` lists them
"""

import os
import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent / "tools"))

from environments import ROOT, ensure, project_variables


def main() -> int:
    task, *rest = sys.argv[1:] or ["help"]
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("Popcorn needs Python 3.11 or later.")
    if task in ("check", "nox"):
        sessions = ["--stop-on-first-error", "-s", "lint", "build", "cluster", "test"] if task == "check" else []
        return subprocess.call([ensure("tools"), "-m", "nox", *sessions, *rest], cwd=ROOT)
    if task in ("demo", "popcorn"):
        program = [str(ROOT / "tools" / "demo.py")] if task == "demo" else ["-m", "popcorn.bench"]
        return subprocess.call([str(ensure("core")), *program, *rest], env=os.environ | project_variables())
    print(__doc__)
    return 0 if task in ("help", "-h", "--help") else 2


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
