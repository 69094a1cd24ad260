"""The fingerprint of a reference, a user's function or an adapter, and which stored values stand for the same code."""

import functools
from collections.abc import Callable
from typing import Any

from popcorn.declare.spec import OpSpec
from popcorn.evidence.fingerprints import released
from popcorn.evidence.fingerprints.live import LiveFingerprint, declaration
from popcorn.evidence.record import REFERENCE


class Fingerprint:
    """Both parts are worked out when they are first needed. `former` is what release 0.1.0 made of the same code."""

    def __init__(self, value: Callable[[], str], former: Callable[[], released.Former] = released.Former) -> None:
        self._value, self._former = functools.cache(value), functools.cache(former)

    @property
    def value(self) -> str:
        return self._value()

    def matches(self, stored: str) -> bool:
        return stored == self._value() or (released.wrote(stored) and self._former().proves(stored))

    def may_match(self, stored: str) -> bool:
        """Also true of a value that cannot show whether the code is the same."""
        return stored == self._value() or (released.wrote(stored) and self._former().allows(stored))


def of_function(function: Callable[..., Any]) -> Fingerprint:
    walk = LiveFingerprint(function)
    return Fingerprint(lambda: walk.value, released.of_objects(walk, function))


def of_reference(spec: OpSpec, built_in: bool) -> Fingerprint:
    if built_in:
        return Fingerprint(lambda: released.kept(spec.name, REFERENCE, LiveFingerprint(*declaration(spec)).value))
    # A user's file may be edited while the process runs, so it is read now.
    walk = LiveFingerprint(*declaration(spec))
    return Fingerprint(lambda: walk.value, released.of_declaration(walk, spec))


def of_adapter(op: str, impl: str, entry: str, splits: str | None, plug_in: str | None) -> Fingerprint:
    """`entry` and `splits` are dotted names, and `plug_in` that of their package if it is not one of Popcorn's."""
    from popcorn.evidence.fingerprints.memo import built_in_fingerprint
    from popcorn.evidence.fingerprints.static import adapter_fingerprint

    if plug_in is None:
        return Fingerprint(lambda: released.kept(op, impl, built_in_fingerprint(entry, splits, op)))
    walk = functools.cache(lambda: adapter_fingerprint(entry, splits, op, plug_in))

    def former() -> released.Former:
        return released.of_adapter(entry, plug_in, blind=bool(splits) or not walk().by_name)

    return Fingerprint(lambda: walk().value, former)
