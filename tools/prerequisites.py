"""What the tests need besides Python packages. `tests/support/provided.py` reads the variables that say where it is."""

import os
import shutil
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import conda_forge
from environments import ENVS, ensure

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_DOWNLOAD = """
import sys
from huggingface_hub import hf_hub_download

for name in ("config", "generation_config", "special_tokens_map", "tokenizer", "tokenizer_config"):
    hf_hub_download(sys.argv[1], f"{name}.json", local_dir=sys.argv[2])
hf_hub_download(sys.argv[1], "model.safetensors", local_dir=sys.argv[2])
"""


def _run(*command: str | Path, **variables: str) -> None:
    subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, check=True)


def _compiler() -> Path:
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise FileNotFoundError("this Python has no headers to compile against (Debian's are in python3-dev)")
    # Inductor runs openssl, to take checksums.
    if (found := shutil.which(os.environ.get("CXX", "g++"))) and shutil.which("openssl"):
        return Path(found)
    # What a newer one builds would not load beside an older C++ library on this machine.
    return conda_forge.install("g++", "gxx=11", "openssl") / "bin" / "g++"


def _firefox() -> Path:
    # Playwright's support for a stock Firefox is young, so their pins move together.
    prefix = conda_forge.install("firefox", "firefox=157", "gtk3", "alsa-lib", "dbus")
    _run(prefix / "bin" / "firefox", "--version", LD_LIBRARY_PATH=str(prefix / "lib"))
    return prefix


def _slurm() -> Path:
    """conda-forge's build has no munge plug-in, and its daemons cannot load their others."""
    path = f"{os.environ['PATH']}{os.pathsep}/usr/sbin"
    if not all(found := [shutil.which(name, path=path) for name in ("slurmctld", "slurmd", "sbatch", "munged")]):
        raise FileNotFoundError("only root can install it (Debian's packages are slurm-wlm and munge)")
    return Path(str(found[0]))


def _model() -> Path:
    folder = ENVS / MODEL.partition("/")[2]
    if not (folder / "model.safetensors").exists():
        print(f"Downloading {MODEL} from Hugging Face", flush=True)
        _run(ensure("core"), "-c", _DOWNLOAD, MODEL, folder)
    return folder


_NEEDS = {
    "COMPILER": (_compiler, "a C++ compiler, for the tests of compiled code"),
    "FIREFOX": (_firefox, "Firefox, for the explorer's tests"),
    "SLURM": (_slurm, "Slurm, for the tests of `submit`"),
    "MODEL": (_model, f"{MODEL}, for the tests on real weights"),
}


def _fetch(name: str) -> str:
    """Empty if it cannot be had."""
    if (known := os.environ.get(f"POPCORN_TEST_{name}")) is not None:
        return known
    fetch, what = _NEEDS[name]
    try:
        return str(fetch())
    except (OSError, subprocess.CalledProcessError) as error:
        reason = (getattr(error, "stderr", "").strip() or str(error)).splitlines()[-1]
        print(f"Cannot get {what}: {reason[:300]}", flush=True)
        return ""


def provide() -> dict[str, str]:
    """The variables for a run of tests. What is missing is named, and in CI it is an error."""
    with ThreadPoolExecutor() as pool:
        found = dict(zip(_NEEDS, pool.map(_fetch, _NEEDS), strict=True))
    if missing := "; ".join(_NEEDS[name][1] for name, place in found.items() if not place):
        if os.environ.get("CI") == "true":
            raise SystemExit(f"CI skips nothing, and it lacks {missing}")
        print(f"Tests will be skipped for want of {missing}", flush=True)
    variables = {f"POPCORN_TEST_{name}": place for name, place in found.items()}
    if (compiler := Path(found["COMPILER"])).is_relative_to(ENVS):
        variables |= {"CXX": str(compiler), "PATH": f"{os.environ['PATH']}{os.pathsep}{compiler.parent}"}
    return variables
