"""One way of computing an op: the reference, a backend's adapter, or a user's function."""

import functools
import importlib
import inspect
import pkgutil
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from popcorn.declare.case import Case
from popcorn.declare.manifest import Caution, Limit, Manifest
from popcorn.declare.spec import OpSpec
from popcorn.declare.split import Split
from popcorn.errors import BackendUnavailableError, DeclarationError
from popcorn.evidence.environment import TRITON_DISTRIBUTIONS
from popcorn.evidence.fingerprints.fingerprint import Fingerprint, of_adapter, of_function
from popcorn.evidence.record import REFERENCE
from popcorn.evidence.store import switched_on
from popcorn.implementations import backends, untuned
from popcorn.implementations.backends import Refusal
from popcorn.implementations.later_parameters import leaving_out, limits_for, parameters_left_out
from popcorn.measure.trial import as_outputs, with_gaps


class Implementation:
    """A function that is already in memory."""

    manifest: Manifest | None = None
    compiles_reference = False
    has_split = False
    # Its kernels are another project's, so that each release of it brings other code.
    wraps_library = False
    # Empty for the reference, whose fingerprint every record carries anyway.
    code = Fingerprint(str)

    def __init__(self, name: str, function: Callable[..., Any], limits: Sequence[Limit] = ()) -> None:
        self.name = name
        self.limits = tuple(limits)
        self._function = function

    @property
    def backend(self) -> str:
        return self.name.partition(":")[0]

    @property
    def fingerprint(self) -> str:
        return self.code.value

    @property
    def library(self) -> str:
        return ""

    def accepts_library(self, version: str) -> bool:
        return True

    def load(self) -> Callable[..., Any]:
        return self._function

    def load_split(self) -> Split | None:
        return None

    def machine_refusal(self, device: torch.device) -> Refusal | None:
        return None

    def limit_refusals(self, case: Case) -> list[Refusal]:
        return [Refusal(each.reason) for each in self.limits if not (isinstance(each, Caution) or each.allows(case))]

    def caution(self, case: Case) -> str | None:
        return next((each.reason for each in self.limits if isinstance(each, Caution) and not each.allows(case)), None)

    def objections(self, case: Case) -> list[Refusal]:
        """Why dispatch must not choose it: its limits, and its cautions too."""
        return [Refusal(limit.reason) for limit in self.limits if not limit.allows(case)]

    def refusals(self, case: Case, device: torch.device) -> list[Refusal]:
        refusal = self.machine_refusal(device)
        return [refusal] if refusal else self.limit_refusals(case)

    def refuse_if(self, refusals: Sequence[Refusal], op: str) -> None:
        if refusals:
            raise refusals[0].error(f"{op}: backend {self.name!r} {'; '.join(each.reason for each in refusals)}")

    def withheld(self) -> str | None:
        """Why only a call that names it may load it, if its library's import changes the process."""
        if self.manifest is None or (module := self.manifest.on_request) is None:
            return None
        switch = f"POPCORN_{self.manifest.name.upper()}"
        if sys.modules.get(module) is not None or switched_on(switch):
            return None
        return (
            f"is used only on request, because importing {module} changes the process: "
            f"import it first, set {switch}=1, or pass backend={self.name!r}"
        )


class Registered(Implementation):
    def __init__(
        self, spec: OpSpec, name: str, function: Callable[..., Any], limits: Sequence[Limit], devices: Sequence[str]
    ) -> None:
        if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*(:[\w.-]+)?", name):
            raise DeclarationError(f"{spec.name}.register takes a name like 'mine' or 'mine:v2', got {name!r}")
        if name == REFERENCE or name in backends.manifests():
            raise DeclarationError(f"{spec.name}.register: {name!r} is one of Popcorn's backends; choose another name")
        left_out = parameters_left_out(spec, function)
        adapted = _with_reference_parameters(spec, name, function, left_out)
        super().__init__(name, leaving_out(spec, adapted, left_out), [*limits, *limits_for(spec, left_out)])
        self._devices = tuple(devices)
        self.code = of_function(function)

    def machine_refusal(self, device: torch.device) -> Refusal | None:
        if self._devices and device.type not in self._devices:
            return Refusal(f"needs {' or '.join(self._devices)} tensors, not {device.type}", BackendUnavailableError)
        return None


def _with_reference_parameters(
    spec: OpSpec, name: str, function: Callable[..., Any], left_out: Sequence[str]
) -> Callable[..., Any]:
    """Calls pass arguments by position; a function that can only take some by name gets a wrapper."""
    if not callable(function):
        raise DeclarationError(f"{spec.name}.register({name!r}) takes a function, got {type(function).__name__}")
    try:
        signature = inspect.signature(function)
    except ValueError:
        return function
    names = {parameter: parameter for parameter in spec.signature.parameters if parameter not in left_out}
    try:
        landed = (signature.bind(*names) if left_out else spec.call(signature.bind, names)).arguments
        if all(landed[parameter] == parameter for parameter in names if parameter in landed):
            return function
    except TypeError:
        pass
    try:
        signature.bind(**names)
    except TypeError:
        wanted = ", ".join(names)
        raise DeclarationError(f"{spec.name}[{name!r}] must take ({wanted}), but it takes {signature}") from None
    return lambda *args, **kwargs: function(**dict(zip(names, args, strict=False)), **kwargs)


class Adapted(Implementation):
    """Named in a manifest. Its module, and so its library, is imported when it is first chosen."""

    manifest: Manifest

    def __init__(self, manifest: Manifest, name: str, entry: str, limits: Sequence[Limit], spec: OpSpec) -> None:
        self.manifest, self.name, self.limits = manifest, name, (*manifest.limits, *limits)
        plug_in = backends.plug_ins().get(manifest.name)
        self._plug_in = plug_in.package if plug_in else None
        package = self._plug_in or f"{backends.PACKAGE}.{manifest.name}"
        self._module, _, self._attribute = f"{package}.{entry}".partition(":")
        self._spec, self._package = spec, package
        self.compiles_reference = entry == manifest.any_op
        self.wraps_library = manifest.distributions[0] not in ("torch", *TRITON_DISTRIBUTIONS)
        self.has_split = manifest.splits is not None and name == manifest.name
        self._splits = f"{package}.{manifest.splits}"
        self._loaded: Callable[..., Any] | None = None

    @functools.cached_property
    def code(self) -> Fingerprint:  # type: ignore[override]
        splits = self._splits.replace(":", ".") if self.has_split else None
        return of_adapter(self._spec.name, self.name, f"{self._module}.{self._attribute}", splits, self._plug_in)

    @functools.cached_property
    def _untuned_package(self) -> str | None:
        """Read once, so that its records say what `load` gave."""
        return None if switched_on(untuned.SWITCH) else self.manifest.autotuned

    @property
    def library(self) -> str:
        version = backends.library_version(self.manifest.distributions) or ""
        return untuned.labelled(version) if version and self._untuned_package else version

    def accepts_library(self, version: str) -> bool:
        return version == self.library or backends.supports(self.manifest.versions, version)

    def machine_refusal(self, device: torch.device) -> Refusal | None:
        return backends.install_refusal(self.manifest) or backends.device_refusal(self.manifest, device)

    def load(self) -> Callable[..., Any]:
        if self._loaded is None:
            try:
                entry = getattr(importlib.import_module(self._module), self._attribute)
                if self.manifest.before_untuned:
                    pkgutil.resolve_name(f"{self._package}.{self.manifest.before_untuned}")()
            except Exception as error:
                reason = f"{self.name} fails to import ({type(error).__name__}: {error}): {self.manifest.install}"
                raise BackendUnavailableError(reason) from error
            if self.compiles_reference:
                entry = _built_from(entry, self._spec)
            else:
                entry = leaving_out(self._spec, entry, parameters_left_out(self._spec, entry))
            self._loaded = untuned.without_search(self._untuned_package, entry) if self._untuned_package else entry
        return self._loaded

    def load_split(self) -> Split | None:
        module, _, attribute = self._splits.partition(":")
        return getattr(importlib.import_module(module), attribute)[self._spec.name] if self.has_split else None


class PlainTorch(Adapted):
    """An adapter that runs wherever torch does."""

    def __init__(self, manifest: Manifest, name: str, entry: str, limits: Sequence[Limit], spec: OpSpec) -> None:
        super().__init__(manifest, name, entry, limits, spec)
        self.has_split = False

    @property
    def library(self) -> str:
        return ""

    def machine_refusal(self, device: torch.device) -> Refusal | None:
        return None


class TorchOperator(PlainTorch):
    """An adapter that needs only torch, but on the backend's devices. No interpreter can run it."""

    def machine_refusal(self, device: torch.device) -> Refusal | None:
        return backends.device_refusal(replace(self.manifest, interpretable=False), device)


def _built_from(build: Callable[[OpSpec], Callable[..., Any]], spec: OpSpec) -> Callable[..., Any]:
    """A backend for any op sees only tensors among the results."""
    if not spec.optional_returns:
        return build(spec)
    built = build(replace(spec, reference=lambda *args, **kwargs: as_outputs(spec.reference(*args, **kwargs))))

    def call(*args: Any, **kwargs: Any) -> Any:
        outputs = built(*args, **kwargs)
        return with_gaps(outputs, spec.optional_returns[: len(spec.returns) - len(outputs)])

    return call


def offered(spec: OpSpec, built_in: bool) -> list[Implementation]:
    found = [Implementation(REFERENCE, spec.reference)]
    for manifest in backends.manifests().values():
        for adapter in manifest.adapters:
            if adapter.op == spec.name and (built_in or manifest.name in backends.plug_ins()):
                name = f"{manifest.name}:{adapter.variant}" if adapter.variant else manifest.name
                kind = (TorchOperator if adapter.needs_device else PlainTorch) if adapter.plain_torch else Adapted
                later = adapter.min_capability > manifest.min_capability
                own = replace(manifest, min_capability=adapter.min_capability) if later else manifest
                found.append(kind(own, name, adapter.entry, adapter.limits, spec))
        if manifest.any_op and spec.empty_results is None:
            found.append(Adapted(manifest, manifest.name, manifest.any_op, (), spec))
    return found
