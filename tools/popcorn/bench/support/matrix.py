"""What the own_manifests offer and the fresh GPU records prove, op by backend."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from popcorn import Op
from popcorn.bench.kinds import read_kind
from popcorn.dispatch.backends import own_manifests
from popcorn.evidence.cache import Entry
from popcorn.evidence.record import FAILURES
from popcorn.evidence.store import Store


class Cell(NamedTuple):
    """One backend's adapters for one op. `tried` counts the cases that passed or failed."""

    passes: bool
    backward: bool
    backward_in_bf16: bool
    failed: int
    tried: int

    def __str__(self) -> str:
        if not (self.passes or self.failed):
            return "unmeasured"
        state = "fail" if not self.passes else "pass" if self.backward else "forward only"
        return f"{state} ({self.failed} of {self.tried} failed)" if self.failed else state


@dataclass(frozen=True)
class Matrix:
    """An op's row has no cell for a backend without an adapter. A `generic` backend compiles any op's reference."""

    rows: dict[str, dict[str, Cell]]
    backends: list[str]
    generic: set[str]
    never_run: set[str]
    devices: list[str]

    def counted(self, op: str) -> dict[str, Cell]:
        """The op's passing cells; a generic backend's only if it has no other."""
        passing = {backend: cell for backend, cell in self.rows[op].items() if cell.passes}
        return {backend: cell for backend, cell in passing.items() if backend not in self.generic} or passing


def build(ops: Sequence[Op], store: Store) -> Matrix:
    rows, ever_run, devices = {}, set(), set()
    for op in ops:
        on_gpus = [entry for entry in store.entries(op.name) if entry.environment.device != "cpu"]
        ever_run |= {entry.impl.partition(":")[0] for entry in on_gpus}
        fresh = [entry for entry in on_gpus if op.subject.staleness(entry) is None]
        devices |= {entry.environment.model for entry in fresh}
        owners = {
            name: impl.backend for name, impl in op.subject.implementations.items() if impl.backend in own_manifests()
        }
        rows[op.name] = {
            backend: _cell([entry for entry in fresh if owners.get(entry.impl) == backend])
            for backend in owners.values()
        }
    generic = {name for name, manifest in own_manifests().items() if manifest.any_op}
    never_run = own_manifests().keys() - ever_run
    backends = sorted(own_manifests(), key=lambda name: (name in never_run, name in generic, name))
    return Matrix(rows, backends, generic, never_run, sorted(devices))


def _cell(entries: list[Entry]) -> Cell:
    """As in dispatch, a pass counts only if the hazards were tried, and not after a breach on its architecture."""
    breached = {(entry.impl, entry.environment.arch) for entry in entries if entry.breach}
    proofs = [
        read_kind(entry.kind)
        for entry in entries
        if entry.status == "pass" and entry.thorough and (entry.impl, entry.environment.arch) not in breached
    ]
    return Cell(
        passes=bool(proofs),
        backward=any(kind.grad for kind in proofs),
        backward_in_bf16=any(kind.grad and kind.dtype == "bf16" for kind in proofs),
        failed=sum(entry.status in FAILURES for entry in entries),
        tried=sum(entry.status in ("pass", *FAILURES) for entry in entries),
    )
