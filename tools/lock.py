"""Pins every `requirements.in` into the `requirements.txt` beside it, by asking pip what it would install."""

import json
import re
import subprocess
import sys
from pathlib import Path

from environments import NO_DEPS, ROOT, bare_pins, lock_file

HEADER = "# Pinned from {} by `nox -s lock`. torch pins its own CUDA libraries.\n"
# They differ between torch's builds, so pinning them would tie a lock file to one build.
_TORCH_CUDA = re.compile(r"cuda-(toolkit|bindings|pathfinder|python|core)$|nvidia-(?!cutlass)")


def lock(source: Path) -> None:
    command = [sys.executable, "-m", "pip", "install", "--dry-run", "--ignore-installed", "-q", "--report", "-"]
    report = json.loads(subprocess.run([*command, "-r", source], check=True, stdout=subprocess.PIPE).stdout)
    found = (item["metadata"] for item in report["install"])
    versions = {re.sub(r"[-_.]+", "-", each["name"]).lower(): each["version"].partition("+")[0] for each in found}
    pins = [f"{name}=={version}\n" for name, version in sorted(versions.items()) if not _TORCH_CUDA.match(name)]
    pins += [f"{NO_DEPS}{pin}\n" for pin in bare_pins(source)]
    source.with_suffix(".txt").write_text(HEADER.format(source.name) + "".join(pins))
    print(f"{source.with_suffix('.txt').relative_to(ROOT)}: {len(pins)} pins")


if __name__ == "__main__":
    every = sorted([*ROOT.glob("*/requirements*.in"), *ROOT.glob("backends/*/requirements*.in")])
    for path in [lock_file(name).with_suffix(".in") for name in sys.argv[1:]] or every:
        lock(path)
