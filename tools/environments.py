"""The checkout's virtualenvs, one for each lock file, under `.envs/`. Needs only the standard library."""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ENVS = ROOT / ".envs"
BACKENDS = sorted(path.parent.name for path in ROOT.glob("backends/*/requirements.txt"))


def import_roots() -> list[Path]:
    return [ROOT / name for name in ("core", "kernels", "reports", "tools")] + [ROOT / "backends" / b for b in BACKENDS]


def project_variables() -> dict[str, str]:
    """The project is never installed in an environment, which would undo Bazel's isolation."""
    return {"PYTHONPATH": os.pathsep.join(map(str, import_roots()))}


def ensure(name: str) -> Path:
    """Returns the Python of `core`, `tests`, `tools` or a backend's environment, built anew if its lock changed."""
    lock = ROOT / ("backends" if name in BACKENDS else "") / name / "requirements.txt"
    folder = ENVS / name
    python, stamp = folder / "bin" / "python", folder / "lock.sha256"
    wanted = hashlib.sha256(lock.read_bytes() + bytes(folder)).hexdigest()
    if not (python.exists() and stamp.exists() and stamp.read_text() == wanted):
        print(f"Setting up {folder.relative_to(ROOT)} from {lock.relative_to(ROOT)}", flush=True)
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        # pip's many notes about its search are shown only if it fails.
        install = [str(python), "-m", "pip", "install", "-q", "--disable-pip-version-check", "-r", str(lock)]
        result = subprocess.run(install, capture_output=True, text=True, check=False)
        if result.returncode:
            raise SystemExit(f"{result.stdout}{result.stderr}pip could not install {lock.relative_to(ROOT)}")
        stamp.write_text(wanted)
    return python
