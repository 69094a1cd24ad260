"""What the manifests offer and the GPU records admit, op by backend."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from popcorn import Op
from popcorn.declare.kinds import read_kind
from popcorn.evidence.admission import admit
from popcorn.evidence.findings import Evidence
from popcorn.evidence.index import entries_in
from popcorn.evidence.store import Store
from popcorn.implementations.backends import own_manifests

STATES = PASS, FORWARD_ONLY, FAIL, UNMEASURED = "pass", "forward only", "fail", "unmeasured"


class Cell(NamedTuple):
    """One backend's adapters for one op. `tried` counts the cases that passed or failed."""

    passes: bool
    backward: bool
    backward_in_bf16: bool
    failed: int
    tried: int

    @property
    def state(self) -> str:
        if self.passes:
            return PASS if self.backward else FORWARD_ONLY
        return FAIL if self.failed else UNMEASURED

    def __str__(self) -> str:
        return f"{self.state} ({self.failed} of {self.tried} failed)" if self.failed else self.state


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
        on_gpus = [
            (entry, origin) for entry, origin in entries_in([store], op.name) if entry.environment.device != "cpu"
        ]
        ever_run |= {entry.impl.partition(":")[0] for entry, _ in on_gpus}
        devices |= {entry.environment.model for entry, _ in on_gpus if op.definition.staleness(entry) is None}
        evidence_of, by_backend = op.definition.evidence_from(on_gpus), defaultdict(list)
        for impl in op.definition.implementations.values():
            if impl.backend in own_manifests():
                by_backend[impl.backend].append(evidence_of(impl.name))
        rows[op.name] = {backend: _cell(evidence) for backend, evidence in by_backend.items()}
    generic = {name for name, manifest in own_manifests().items() if manifest.any_op}
    never_run = own_manifests().keys() - ever_run
    backends = sorted(own_manifests(), key=lambda name: (name in never_run, name in generic, name))
    return Matrix(rows, backends, generic, never_run, sorted(devices))


def _cell(adapters: list[Evidence]) -> Cell:
    """A pass counts if dispatch admits its case."""
    admitted, failed, passed = [], 0, 0
    for evidence in adapters:
        for place in {each.entry.environment.arch: each.entry.environment for each in evidence.stored}.values():
            found = evidence.on(place)
            passes = [each.entry for of_kind in found.passes.values() for each in of_kind]
            failed, passed = failed + len(found.failures), passed + len({(e.kind, str(e.dims)) for e in passes})
            for entry in passes:
                case = (kind := read_kind(entry.kind)).case(evidence.spec, entry.dims)
                if entry.thorough and case and not admit(evidence, case, place).objection:
                    admitted.append(kind)
    backward = [kind for kind in admitted if kind.grad]
    return Cell(bool(admitted), bool(backward), any(kind.dtype == "bf16" for kind in backward), failed, failed + passed)
