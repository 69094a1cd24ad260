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
_BUILDING: dict[str, threading.Lock] = {}


def import_roots() -> list[Path]:
    return [ROOT / name for name in ("core", "kernels", "reports", "tools")] + [ROOT / "backends" / b for b in BACKENDS]


def project_variables() -> dict[str, str]:
    """The project is never installed in an environment, which would undo Bazel's isolation."""
    return {"PYTHONPATH": os.pathsep.join(map(str, import_roots()))}


def _lock_file(name: str) -> Path:
    return ROOT / ("backends" if name in BACKENDS else "") / name / "requirements.txt"


def _pins(name: str) -> set[str]:
    return {line for line in _lock_file(name).read_text().splitlines() if line and not line.startswith("#")}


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


def ensure(name: str) -> Path:
    """Returns the Python of `core`, `tests`, `tools` or a backend's environment, built anew if its lock changed."""
    lock, folder = _lock_file(name), ENVS / name
    python, stamp = folder / "bin" / "python", folder / "lock.sha256"
    wanted = hashlib.sha256(lock.read_bytes() + bytes(folder)).hexdigest()
    with _BUILDING.setdefault(name, threading.Lock()):
        if not (python.exists() and stamp.exists() and stamp.read_text() == wanted):
            print(f"Setting up {folder.relative_to(ROOT)} from {lock.relative_to(ROOT)}", flush=True)
            _create(folder, _seed(name))
            # pip's many notes about its search are shown only if it fails.
            install = [str(python), "-m", "pip", "install", "-q", "--disable-pip-version-check", "-r", str(lock)]
            result = subprocess.run(install, capture_output=True, text=True, check=False)
            if result.returncode:
                raise SystemExit(f"{result.stdout}{result.stderr}pip could not install {lock.relative_to(ROOT)}")
            stamp.write_text(wanted)
    return python
