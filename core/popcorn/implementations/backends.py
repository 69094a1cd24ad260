"""Finds the backends' manifests, and says whether each can run here."""

import functools
import importlib
import pkgutil
from typing import NamedTuple

import torch

from popcorn.declare.manifest import Manifest
from popcorn.errors import BackendUnavailableError, BackendVersionError, DispatchError
from popcorn.evidence.environment import installed_version
from popcorn.evidence.record import REFERENCE
from popcorn.evidence.store import switched_on
from popcorn.implementations import plugins

PACKAGE = "popcorn.backends"


class Refusal(NamedTuple):
    """Why an implementation cannot take a call, and the error that forcing it raises."""

    reason: str
    error: type[DispatchError] = DispatchError


@functools.cache
def own_manifests() -> dict[str, Manifest]:
    try:
        folders = importlib.import_module(PACKAGE).__path__
    except ModuleNotFoundError:
        return {}
    names = sorted(module.name for module in pkgutil.iter_modules(folders) if module.ispkg)
    return {name: importlib.import_module(f"{PACKAGE}.{name}").MANIFEST for name in names}


@functools.cache
def plug_ins() -> dict[str, plugins.PlugIn]:
    return plugins.discover(taken={REFERENCE, *own_manifests()})


def manifests() -> dict[str, Manifest]:
    return own_manifests() | {name: plug_in.manifest for name, plug_in in plug_ins().items()}


@functools.cache
def library_version(distributions: tuple[str, ...]) -> str | None:
    return installed_version(distributions)


@functools.cache
def supports(versions: str, version: str) -> bool:
    from packaging.specifiers import SpecifierSet
    from packaging.version import InvalidVersion

    try:
        return SpecifierSet(versions).contains(version, prereleases=True)
    except InvalidVersion:
        return False


def install_refusal(manifest: Manifest) -> Refusal | None:
    library, version = manifest.distributions[0], library_version(manifest.distributions)
    if version is None:
        return Refusal(f"needs {library}, which is not installed: {manifest.install}", BackendUnavailableError)
    if not supports(manifest.versions, version):
        reason = f"needs {library}{manifest.versions}, but {version} is installed: {manifest.install}"
        return Refusal(reason, BackendVersionError)
    return None


def device_refusal(manifest: Manifest, device: torch.device) -> Refusal | None:
    if manifest.interpretable and switched_on("TRITON_INTERPRET"):
        # Otherwise the interpreter's runs would be recorded as the GPU's.
        return None if device.type == "cpu" else Refusal("takes only cpu tensors under TRITON_INTERPRET=1")
    if device.type not in manifest.devices:
        return Refusal(f"needs {' or '.join(manifest.devices)} tensors, not {device.type}", BackendUnavailableError)
    if device.type == "cuda":
        capability, most = torch.cuda.get_device_capability(device), manifest.max_capability
        if capability < manifest.min_capability:
            return Refusal("needs compute capability {}.{}".format(*manifest.min_capability), BackendUnavailableError)
        if most and capability > most:
            return Refusal("needs compute capability {}.{} at most".format(*most), BackendUnavailableError)
    if device.type in manifest.needs and (lack := manifest.needs[device.type]()):
        return Refusal(lack, BackendUnavailableError)
    return None
