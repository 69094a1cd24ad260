"""The object that users call."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from popcorn.call.entry import generate_entries
from popcorn.call.router import Router
from popcorn.call.scope import Forced
from popcorn.declare.binding import name_arguments, with_masks
from popcorn.declare.manifest import FORWARD_ONLY, Limit
from popcorn.declare.spec import OpSpec
from popcorn.errors import ArgumentError, BackendUnavailableError
from popcorn.evidence.environment import default_device, resolve_device
from popcorn.evidence.record import Record
from popcorn.implementations.catalog import find
from popcorn.implementations.definition import OpDefinition
from popcorn.implementations.implementation import Registered
from popcorn.selection.explanation import Explanation

Function = TypeVar("Function", bound=Callable[..., Any])
Device = str | torch.device


class Op:
    """Call it like its reference, with three more keywords: `backend`, `validate` and `bench`."""

    if TYPE_CHECKING:

        def __call__(
            self, *args: Any, backend: str | None = None, validate: bool = False, bench: bool = False, **kwargs: Any
        ) -> Any: ...

        def _lean_key(self, *args: Any, **kwargs: Any) -> tuple[Any, dict[str, Any]]: ...

    def __init__(self, router: Router) -> None:
        self._router = router
        self.definition, self.spec = router.definition, router.spec
        self.name = self.__name__ = router.spec.name
        self.reference = router.spec.reference
        parameters = router.spec.signature.parameters
        self._defaults = {name: p.default for name, p in parameters.items() if p.default is not p.empty}

    @staticmethod
    def create(spec: OpSpec) -> "Op":
        router = Router(OpDefinition(spec))
        members = generate_entries(spec, router) | {"__doc__": spec.reference.__doc__}
        op: Op = type(spec.name, (Op,), members | {"__module__": spec.reference.__module__})(router)
        return op

    @property
    def subject(self) -> OpDefinition:
        """The released name of `definition`."""
        return self.definition

    def __getitem__(self, backend: str) -> Forced:
        if not torch.compiler.is_dynamo_compiling():
            self.definition.named(backend)
        return Forced(self, self._router.scope, backend)

    def register(
        self, name: str, *, limits: Sequence[Limit] = (), devices: Sequence[str] = (), backward: bool = True
    ) -> Callable[[Function], Function]:
        """Adds an implementation, or replaces yours of that name. Dispatch picks it once it has passed and is timed."""

        def add(function: Function) -> Function:
            all_limits = [*limits, *([] if backward else [FORWARD_ONLY])]
            device_types = [devices] if isinstance(devices, str) else devices
            self.definition.add(Registered(self.spec, name, function, all_limits, device_types))
            ranker = self._router.chooser.ranker
            ranker.blocked = {key: reason for key, reason in ranker.blocked.items() if key[0] != name}
            self._router.chooser.index.forget()
            self._router.forget()
            return function

        if not isinstance(name, str):
            add(name)
        return add

    def available_backends(self, device: Device | None = None) -> list[str]:
        """The implementations that can run on `device`, or on any device of this machine."""
        devices = {torch.device("cpu"), default_device()} if device is None else {_usable(device)}
        impls = self.definition.implementations.values()
        return [impl.name for impl in impls if any(impl.machine_refusal(each) is None for each in devices)]

    def explain(self, *args: Any, backend: str | None = None, **kwargs: Any) -> Explanation:
        """What this call would run, and why. Runs nothing."""
        return self._router.explain(name_arguments(self.spec, args, kwargs), backend)

    def explain_compiled(self, *args: Any, backend: str | None = None, **kwargs: Any) -> Explanation:
        """What this call would run under torch.compile, with these sizes fixed."""
        return self._router.explain(name_arguments(self.spec, args, kwargs), backend, compiled=True)

    def lean(self, *args: Any, otherwise: Callable[..., Any], **kwargs: Any) -> Any:
        """A call that must not build the op's large temporary. It runs the best kernel even if the reference is
        faster, and with no admitted kernel it returns `otherwise`, called with every argument.
        """
        names = self.spec.positional + self.spec.keyword_only
        if torch.compiler.is_dynamo_compiling():
            arguments = {**self._defaults, **{names[place]: value for place, value in enumerate(args)}, **kwargs}
            key, arguments = None, with_masks(self.spec, arguments)
        else:
            try:
                key, arguments = self._lean_key(*args, **kwargs)
            except TypeError:
                key, arguments = None, name_arguments(self.spec, args, kwargs)
        ran, result = self._router.lean(key, arguments)
        return result if ran else self.spec.call(otherwise, arguments)

    def validate(
        self, *args: Any, backend: str | None = None, device: Device | None = None, **kwargs: Any
    ) -> list[Record]:
        """Judges these inputs and their hazard variants, or with no inputs the op's own check cases."""
        return self._examine(args, kwargs, backend, device, timed=False)

    def benchmark(
        self, *args: Any, backend: str | None = None, device: Device | None = None, **kwargs: Any
    ) -> list[Record]:
        """Judges and times these inputs, or with no inputs the op's own timed cases, beside the reference."""
        return self._examine(args, kwargs, backend, device, timed=True)

    def _examine(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], backend: str | None, device: Device | None, timed: bool
    ) -> list[Record]:
        router = self._router
        if not args and not kwargs:
            chosen = default_device() if device is None else _usable(device)
            return router.measure(lambda: router.checks.own(backend, chosen, timed))
        arguments = name_arguments(self.spec, args, kwargs)
        case, found = router.bind_for_measuring(arguments)
        if device is not None and torch.device(device).type != found.type:
            raise ArgumentError(f"{self.name}: argument 'device': expected {found}, like the inputs, got {device}")
        return router.measure(lambda: router.checks.given(backend, case, arguments, found, timed))

    def __reduce__(self) -> tuple[Any, ...]:
        return find, (self.name, self.reference.__module__)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Op":
        return self

    def __copy__(self) -> "Op":
        return self

    def __repr__(self) -> str:
        return f"<popcorn op {self.spec.describe()}>"


def _usable(device: Device) -> torch.device:
    if torch.device(device).type == "cuda" and not torch.cuda.is_available():
        raise BackendUnavailableError(f"device {str(device)!r} was asked for, but this machine has no CUDA GPU")
    return resolve_device(device)
