"""The checkout's virtualenvs, one for each lock file, under `.envs/`. Needs only the standard library."""

import hashlib
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ENVS = ROOT / ".envs"
BACKENDS = sorted(path.parent.name for path in ROOT.glob("backends/*/requirements.txt"))
# A lock file's line that starts so pins a wheel to install without its dependencies. To pip, it is a comment.
NO_DEPS = "# --no-deps "
# The ends of the versions that we claim. Their few tests import too little to pay for compiling all of torch's files.
EXTREMES = ("tests-oldest", "tests-newest")
_BUILDING: dict[str, threading.Lock] = {}


def import_roots() -> list[Path]:
    return [ROOT / name for name in ("core", "kernels", "reports", "tools")] + [ROOT / "backends" / b for b in BACKENDS]


def project_variables() -> dict[str, str]:
    """The project is never installed in an environment, which would undo Bazel's isolation."""
    return {"PYTHONPATH": os.pathsep.join(map(str, import_roots()))}


def entries(path: Path) -> list[str]:
    """The lines of a list that may be absent, without their comments."""
    lines = path.read_text(encoding="utf-8-sig").splitlines() if path.exists() else []
    return [line for line in (raw.partition("#")[0].strip() for raw in lines) if line]


def bare_pins(path: Path) -> list[str]:
    return [line.removeprefix(NO_DEPS) for line in path.read_text().splitlines() if line.startswith(NO_DEPS)]


def bench_environment(backend: str) -> str:
    """A backend whose library needs more to run than its tests do has a second lock file, requirements-bench.txt."""
    return f"{backend}-bench" if lock_file(f"{backend}-bench").exists() else backend


def bench_variables(backend: str) -> dict[str, str]:
    """What a backend's bench.env sets for a process that measures it."""
    return dict(line.split("=", 1) for line in entries(ROOT / "backends" / backend / "bench.env"))


def lock_file(name: str) -> Path:
    """A name like `tests-oldest` stands for `tests/requirements-oldest.txt`."""
    folder = name.partition("-")[0]
    parent = ROOT / "backends" if folder in BACKENDS else ROOT
    return parent / folder / f"requirements{name.removeprefix(folder)}.txt"


def _pins(name: str) -> set[str]:
    return {*entries(lock_file(name)), *bare_pins(lock_file(name))}


def _seed(name: str) -> str | None:
    """The largest other environment that holds nothing but pins of this one."""
    names, pins = ["core", *BACKENDS], _pins(name)
    earlier = names[: names.index(name)] if name in names else []
    within = [other for other in names if _pins(other) < pins or (other in earlier and _pins(other) == pins)]
    return max(within, key=lambda other: len(_pins(other)), default=None)


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def _create(folder: Path, seed: str | None) -> None:
    """Linking a seed's packages takes a second, where installing torch again takes a minute."""
    subprocess.run([sys.executable, "-m", "venv", "--clear", *(["--without-pip"] if seed else []), folder], check=True)
    if seed:
        shutil.copytree(ensure(seed).parents[1] / "lib", folder / "lib", copy_function=_link, dirs_exist_ok=True)


def _install(python: Path, lock: Path, *arguments: str) -> None:
    # pip's many notes about its search are shown only if it fails.
    command = [str(python), "-m", "pip", "install", "-q", "--disable-pip-version-check", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        raise SystemExit(f"{result.stdout}{result.stderr}pip could not install {lock.relative_to(ROOT)}")


def ensure(name: str) -> Path:
    """Returns the Python of `core`, `tests`, `tools` or a backend's environment, built anew if its lock changed."""
    lock, folder = lock_file(name), ENVS / name
    python, stamp = folder / "bin" / "python", folder / "lock.sha256"
    wanted = hashlib.sha256(lock.read_bytes() + bytes(folder)).hexdigest()
    with _BUILDING.setdefault(name, threading.Lock()):
        if not (python.exists() and stamp.exists() and stamp.read_text() == wanted):
            print(f"Setting up {folder.relative_to(ROOT)} from {lock.relative_to(ROOT)}", flush=True)
            _create(folder, _seed(name))
            _install(python, lock, *(["--no-compile"] if name in EXTREMES else []), "-r", str(lock))
            if bare := bare_pins(lock):
                _install(python, lock, "--no-deps", *bare)
            stamp.write_text(wanted)
    return python


def overlay(pin: str) -> Path:
    """A folder with that one release, which hides an environment's own when it is on PYTHONPATH."""
    folder = ENVS / pin.replace("==", "-")
    if not (stamp := folder / "complete").exists():
        print(f"Setting up {folder.relative_to(ROOT)}", flush=True)
        _install(Path(sys.executable), folder, "--no-deps", "--upgrade", "--target", str(folder), pin)
        stamp.touch()
    return folder
