"""Finds Bazel, or installs conda-forge's build under `.envs/`."""

import os
import shutil
import subprocess
import urllib.request

import conda_forge
from environments import ENVS, ROOT

_REGISTRY = "https://bcr.bazel.build/bazel_registry.json"


def bazel() -> tuple[str, dict[str, str]]:
    """The program, and the variables that it needs."""
    version = (ROOT / ".bazelversion").read_text().strip()
    if not (ENVS / f"bazel-{version}").exists() and (found := shutil.which("bazelisk") or shutil.which("bazel")):
        return found, {}
    try:
        prefix = conda_forge.install(f"bazel-{version}", f"bazel={version}")
    except subprocess.CalledProcessError as error:
        raise SystemExit(f"Cannot get Bazel, without which no test runs: {error.stderr}") from None
    variables = {"JAVA_HOME": str(prefix / "lib" / "jvm"), "PATH": f"{os.environ['PATH']}{os.pathsep}{prefix / 'bin'}"}
    return str(prefix / "bin" / "bazel"), variables


def registry_is_reachable() -> bool:
    try:
        with urllib.request.urlopen(_REGISTRY, timeout=5):
            return True
    except OSError:
        return False
