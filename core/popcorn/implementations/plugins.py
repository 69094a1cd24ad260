"""Backends in other people's packages, named by entry points. No fault in one may reach the other backends."""

import contextlib
import importlib
import os
import re
import sys
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from importlib import metadata
from typing import Any, NamedTuple

from popcorn.declare.manifest import Adapter, Limit, Manifest
from popcorn.errors import DeclarationError
from popcorn.notices import warn_once

GROUP = "popcorn.backends"
_ENTRY = re.compile(r"\w+(\.\w+)*:\w+")


class PlugIn(NamedTuple):
    package: str
    manifest: Manifest


def discover(taken: Collection[str]) -> dict[str, PlugIn]:
    found: dict[str, PlugIn] = {}
    for name, package in _entry_points():
        try:
            if name in taken or name in found:
                raise DeclarationError(f"there is already a backend named {name!r}")
            found[name] = PlugIn(package, _guarded(_checked(name, package)))
        except (Exception, SystemExit) as error:
            cause = error if isinstance(error, DeclarationError) else f"{type(error).__name__}: {error}"
            warn_once(RuntimeWarning, f"the plug-in {name!r} in {package} is ignored: {cause}")
    return found


def _entry_points() -> list[tuple[str, str]]:
    """`metadata.entry_points` parses every distribution's file, and raises if any is malformed."""
    points: set[tuple[str, str]] = set()
    seen: set[str] = set()
    for folder in (entry for entry in sys.path if isinstance(entry, str)):
        for child in _children(folder):
            if not child.endswith((".dist-info", ".egg-info")):
                continue
            # As with imports, the first copy of a distribution hides the later ones.
            distribution = re.sub(r"[_.]+", "_", child.rpartition(".")[0].partition("-")[0]).lower()
            if distribution not in seen:
                seen.add(distribution)
                points.update(_declared_in(os.path.join(folder, child)))
    return sorted(points)


def _children(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder or "."))
    except OSError:
        return []


def _declared_in(distribution: str) -> list[tuple[str, str]]:
    with contextlib.suppress(OSError), open(os.path.join(distribution, "entry_points.txt"), "rb") as file:
        if f"[{GROUP}]".encode() not in file.read():
            return []
        try:
            points = metadata.Distribution.at(distribution).entry_points
            return [(point.name, point.value) for point in points if point.group == GROUP]
        except Exception as error:
            warn_once(RuntimeWarning, f"the plug-ins of {distribution} are ignored: bad entry_points.txt ({error})")
    return []


def _checked(name: str, package: str) -> Manifest:
    from packaging.specifiers import SpecifierSet

    _need(name.isidentifier() and name.isascii(), "its name must be an ASCII identifier")
    _need(all(map(str.isidentifier, package.split("."))), "its entry point must name a package, and nothing in it")
    module = importlib.import_module(package)
    _need(hasattr(module, "__path__"), "its entry point must name a package, not a single module")
    manifest = getattr(module, "MANIFEST", None)
    if not isinstance(manifest, Manifest):
        raise DeclarationError("it has no MANIFEST that is a popcorn.Manifest")
    _need(manifest.name == name, f"its MANIFEST is named {manifest.name!r}, unlike its entry point")
    for field, kind in {"distributions": str, "devices": str, "adapters": Adapter, "min_capability": int}.items():
        _need(_holds(getattr(manifest, field), kind), f"`{field}` must be a tuple of {kind.__name__}")
    _need(_holds(manifest.max_capability or (), int), "`max_capability` must be a tuple of int")
    _need(bool(manifest.distributions) and all(manifest.distributions), "`distributions` must name its library")
    _need(isinstance(manifest.versions, str), "`versions` must be a range like '>=1.2'")
    SpecifierSet(manifest.versions)
    for limits in (manifest.limits, *(adapter.limits for adapter in manifest.adapters)):
        _need(_holds(limits, Limit), "`limits` must be a tuple of Limit")
    optional = (entry for entry in (manifest.any_op, manifest.splits) if entry is not None)
    for entry in (*(adapter.entry for adapter in manifest.adapters), *optional):
        _need(isinstance(entry, str) and bool(_ENTRY.fullmatch(entry)), f"{entry!r} must be like 'module:function'")
    return manifest


def _need(condition: bool, otherwise: str) -> None:
    if not condition:
        raise DeclarationError(otherwise)


def _holds(values: object, kind: type) -> bool:
    return isinstance(values, tuple) and all(isinstance(value, kind) for value in values)


def _guarded(manifest: Manifest) -> Manifest:
    """Its checks run in every choice for its ops, so one that raises must only refuse."""

    def guard(check: Callable[..., Any], what: str, refusal: object) -> Callable[..., Any]:
        def guarded(*args: Any) -> Any:
            try:
                return check(*args)
            except Exception as error:
                message = f"the plug-in {manifest.name!r} is skipped where {what} raises {error!r}"
                warn_once(RuntimeWarning, message, topic=f"plug-in {manifest.name}")
                return refusal

        return guarded

    def limits(given: Iterable[Limit]) -> tuple[Limit, ...]:
        return tuple(each._replace(allows=guard(each.allows, f"its limit {each.reason!r}", False)) for each in given)

    failed = "could not check this machine"
    return replace(
        manifest,
        adapters=tuple(adapter._replace(limits=limits(adapter.limits)) for adapter in manifest.adapters),
        limits=limits(manifest.limits),
        needs={device: guard(check, f"its check for {device}", failed) for device, check in manifest.needs.items()},
    )
