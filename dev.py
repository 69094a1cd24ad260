"""Sets up what a task needs under .envs/, then runs it. Needs only Python 3.11 or later.

python dev.py demo        check and time a few ops here, show the winners, and make a dispatched call
python dev.py check       lint, types, installs from the wheel and from git, the oldest versions, and the Bazel tests
python dev.py popcorn ... the command line, from this checkout
python dev.py nox ...     any other task; `nox -l` lists them
"""

import os
import subprocess
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent / "tools"))

from bazel_setup import bazel
from environments import BACKENDS, ROOT, ensure, project_variables
from prerequisites import provide


def nox(*arguments: str) -> int:
    return subprocess.call([ensure("tools"), "-m", "nox", *arguments], cwd=ROOT)


def nox_after(environment: Future[Path], *arguments: str) -> subprocess.CompletedProcess[str]:
    """Its output is kept, since other sessions are printing."""
    environment.result()
    command = [str(ensure("tools")), "-m", "nox", *arguments]
    return subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)


def check(arguments: list[str]) -> int:
    """The first sessions need only two environments and one core, so the others are built meanwhile."""
    with ThreadPoolExecutor(4) as pool:
        core, builder = pool.submit(ensure, "core"), pool.submit(bazel)
        old_libraries = pool.submit(ensure, "tests-oldest")
        os.environ.update(provide())
        core.result(), builder.result()
        others = pool.submit(lambda: [ensure(name) for name in ("tests", *BACKENDS)])
        oldest = pool.submit(nox_after, old_libraries, "-s", "oldest", *arguments)
        failed = nox("--stop-on-first-error", "-s", "lint", "build", "cluster", *arguments)
        others.result()
    print(oldest.result().stdout, flush=True)
    return failed or oldest.result().returncode or nox("-s", "test", *arguments)


def main() -> int:
    task, *rest = sys.argv[1:] or ["help"]
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("Popcorn needs Python 3.11 or later.")
    if task in ("check", "nox"):
        return check(rest) if task == "check" else nox(*rest)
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
