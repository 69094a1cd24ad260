"""What is stored about one implementation of an op, and how it bears on an environment."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from popcorn.declare.case import Case
from popcorn.declare.spec import Dims, OpSpec
from popcorn.evidence.cache import Entry
from popcorn.evidence.environment import Environment
from popcorn.evidence.record import FAILURES, Timing
from popcorn.evidence.store import Origin

_FEWEST_FOR_A_MEDIAN = 5
_HOST_NOISE = 4.0


class Stored(NamedTuple):
    """`stale` says what has changed since it was measured."""

    entry: Entry
    origin: Origin
    stale: str | None


class Finding(NamedTuple):
    """`remoteness` is 0 for this very environment; it grows by 1 for other versions and by 2 for another model.

    `steady` is the entry's timing with the noise of a single host measurement taken out.
    """

    entry: Entry
    remoteness: int
    origin: Origin
    steady: Timing | None
    stale: str | None = None

    @property
    def shipped(self) -> bool:
        """Pulled evidence ranks with the shipped, so that a pass in one cannot hide a failure in the other."""
        return self.origin != "local"

    @property
    def precedence(self) -> tuple[int, bool]:
        return self.remoteness, self.shipped


class Findings:
    """Those of one architecture. Once the code changes a pass expires, a timing is a hint, and a failure stands."""

    def __init__(self, found: list[Finding]) -> None:
        self.all = found
        self.fresh = [each for each in found if not each.stale]
        self.timed = [each for each in found if each.entry.timing]
        self.passes: dict[str, list[Finding]] = {}
        for each in self.fresh:
            if each.entry.status == "pass":
                self.passes.setdefault(each.entry.kind, []).append(each)
        self.failures = [each for each in found if each.entry.status in FAILURES and not self._overturned(each)]
        self.out_of_memory = [each for each in self.fresh if each.entry.status == "oom"]
        self.unrepeatable = [each for each in self.fresh if each.entry.repeats is False]

    def has(self, kind: str, dims: Dims, thorough: bool) -> bool:
        """Whether that case has had its check, whatever came of it."""
        entries = (each.entry for each in self.fresh if each.entry.kind == kind and each.entry.dims == dims)
        return any(entry.settles(thorough, timed=False) for entry in entries)

    def _overturned(self, failure: Finding) -> bool:
        """By a pass at its own case. If the code is the same, that shows only that a wrong result is intermittent."""
        entry = failure.entry
        if entry.passed_later and (failure.stale or entry.status != "fail"):
            return True
        return any(
            each.entry.dims == entry.dims
            and each.entry.thorough >= entry.thorough
            and (failure.stale or each.precedence < failure.precedence)
            for each in self.passes.get(entry.kind, ())
        )


class Evidence:
    """`library` is the version in use, `caution` gives a known fault that a case could meet, and `baseline` is the
    reference's evidence. With `per_release`, a pass speaks only for the version of the library that earned it.
    """

    def __init__(
        self,
        spec: OpSpec,
        stored: Iterable[Stored],
        library: str = "",
        caution: Callable[[Case], str | None] = lambda case: None,
        baseline: "Evidence | None" = None,
        per_release: bool = False,
    ) -> None:
        self.spec, self.stored, self.caution, self.baseline = spec, list(stored), caution, baseline or self
        self._library, self._per_release = library, per_release
        places = (each.entry.environment for each in self.stored)
        self._architectures = Counter((place.arch, place.is_gpu) for place in places)
        self._by_environment: dict[Environment, Findings] = {}

    def on(self, environment: Environment) -> Findings:
        """That of this architecture alone."""
        if environment not in self._by_environment:
            near = [each for each in self.stored if each.entry.environment.arch == environment.arch]
            found = [
                Finding(entry, self._remoteness(entry, environment), origin, steady, stale or self._outdated(entry))
                for (entry, origin, stale), steady in zip(near, _steadied(near), strict=True)
            ]
            self._by_environment[environment] = Findings(found)
        return self._by_environment[environment]

    def elsewhere(self, environment: Environment) -> list[Environment]:
        """The other GPU architectures that it was measured on, the best covered first. They hint, and admit nothing."""
        others = (arch for (arch, gpu), _ in self._architectures.most_common() if gpu and arch != environment.arch)
        return [environment._replace(arch=arch) for arch in others] if environment.is_gpu else []

    def _outdated(self, entry: Entry) -> str | None:
        theirs, ours = (version.partition("+")[0] for version in (entry.library, self._library))
        return f"its library went from {theirs} to {ours}" if self._per_release and ours not in ("", theirs) else None

    def _remoteness(self, entry: Entry, here: Environment) -> int:
        there = entry.environment
        other_versions = (there.torch, there.triton, entry.library) != (here.torch, here.triton, self._library)
        return 2 * (there.model != here.model) + other_versions


def _steadied(stored: Sequence[Stored]) -> list[Timing | None]:
    """Launching GPU work costs the host about the same at any size, so the median over sizes is the better figure.

    A time far from that median, or of a call that waits for the GPU, does depend on its size and is kept.
    """
    hosts = defaultdict(list)
    groups = [(entry.environment, entry.library, entry.kind, *rest) for entry, *rest in stored]
    timings = [each.entry.timing for each in stored]
    for group, timing in zip(groups, timings, strict=True):
        if timing and timing.busy_us not in (None, timing.host_us):
            hosts[group].append(timing.host_us)
    usual = {group: statistics.median(times) for group, times in hosts.items() if len(times) >= _FEWEST_FOR_A_MEDIAN}

    def steady(timing: Timing | None, median: float | None) -> Timing | None:
        if timing is None or median is None or timing.busy_us == timing.host_us:
            return timing
        return timing._replace(host_us=median) if 1 / _HOST_NOISE < timing.host_us / median < _HOST_NOISE else timing

    return [steady(timing, usual.get(group)) for group, timing in zip(groups, timings, strict=True)]
