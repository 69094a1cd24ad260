"""The hardware and versions that a record was measured on."""

import functools
import platform
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import torch

TRITON_DISTRIBUTIONS = ("triton", "pytorch-triton", "triton-windows")


class Environment(NamedTuple):
    """`device` is a GPU's model name, or the device type. `model` also tells one CPU from another."""

    device: str
    model: str
    arch: str
    torch: str
    triton: str

    @property
    def is_gpu(self) -> bool:
        return self.arch.startswith(("sm_", "gfx"))

    def __str__(self) -> str:
        return f"{self.model}, torch {self.torch}" + (f", triton {self.triton}" if self.triton else "")


def installed_version(distributions: tuple[str, ...]) -> str | None:
    for name in distributions:
        try:
            return metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return None


def default_device() -> torch.device:
    return resolve_device("cuda" if torch.cuda.is_available() else "cpu")


def resolve_device(device: str | torch.device) -> torch.device:
    device = torch.device(device)
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return device


@functools.cache
def environment_of(device: torch.device) -> Environment:
    version = str(torch.__version__)
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        arch = gpu.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"
        return Environment(gpu.name, gpu.name, arch, version, installed_version(TRITON_DISTRIBUTIONS) or "")
    model = _cpu_model() if device.type == "cpu" else device.type
    return Environment(device.type, model, f"{device.type}_{platform.machine()}", version, "")


def _cpu_model() -> str:
    try:
        with Path("/proc/cpuinfo").open() as lines:
            return next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), "cpu")
    except OSError:
        return "cpu"
