"""Finds Bazel, or installs conda-forge's build under `.envs/`."""

import asyncio
import os
import shutil
import urllib.request
from pathlib import Path

from environments import ENVS, ROOT

_REGISTRY = "https://bcr.bazel.build/bazel_registry.json"


async def _install(prefix: Path, version: str) -> None:
    import rattler

    found = await rattler.solve(["conda-forge"], [f"bazel={version}"], virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(found, prefix, execute_link_scripts=True, show_progress=False)


def bazel() -> tuple[str, dict[str, str]]:
    """The program, and the variables that it needs."""
    version = (ROOT / ".bazelversion").read_text().strip()
    prefix = ENVS / f"bazel-{version}"
    if not prefix.exists() and (found := shutil.which("bazelisk") or shutil.which("bazel")):
        return found, {}
    if not (prefix / "complete").exists():
        print(f"Installing Bazel {version} from conda-forge into {prefix.relative_to(ROOT)}", flush=True)
        asyncio.run(_install(prefix, version))
        (prefix / "complete").touch()
    variables = {"JAVA_HOME": str(prefix / "lib" / "jvm"), "PATH": f"{os.environ['PATH']}{os.pathsep}{prefix / 'bin'}"}
    return str(prefix / "bin" / "bazel"), variables


def registry_is_reachable() -> bool:
    try:
        with urllib.request.urlopen(_REGISTRY, timeout=5):
            return True
    except OSError:
        return False


if __name__ == "__main__":
    bazel()
