"""The page's data: for each op and device, every planned or recorded case, with each implementation's result."""

import inspect
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import popcorn
from popcorn import KERNELS, DeclarationError
from popcorn.bench.explorer.models import MODELS, STEPS, Part, Step
from popcorn.bench.explorer.results import Json, Results, read
from popcorn.bench.roofline import DEVICE_RATES, Work, best_seen, work_of
from popcorn.declare.case import Case
from popcorn.declare.kinds import read_kind
from popcorn.declare.plan import Planned, plan
from popcorn.declare.spec import OpSpec
from popcorn.evidence.environment import Environment, default_device, environment_of
from popcorn.evidence.findings import Stored
from popcorn.evidence.store import Store
from popcorn.implementations.catalog import built_in_modules
from popcorn.implementations.definition import OpDefinition

Key = tuple[str, tuple[tuple[str, int], ...]]


def _key(spec: OpSpec, case: Case) -> Key:
    return spec.kind(case), tuple(case.dims.items())


def survey(names: Sequence[str], stores: Sequence[Store]) -> Json:
    surveyed = [_Op(name, stores) for name in names]
    counts = Counter(each.entry.environment for op in surveyed for each in op.stored)
    # The page opens on the best measured device.
    devices = list({place.model: place for place, _ in counts.most_common()}.values())
    devices = devices or [environment_of(default_device())]
    ops = [op.describe(devices) for op in surveyed]
    return {
        "version": popcorn.__version__,
        "devices": [_device(place, [op["cases"][index] for op in ops]) for index, place in enumerate(devices)],
        "ops": ops,
        "steps": [step.label for step in STEPS],
        "models": _models({op.name: op for op in surveyed}, devices),
        "warnings": list(dict.fromkeys(problem for store in stores for problem in store.problems)),
    }


def _models(ops: dict[str, "_Op"], devices: list[Environment]) -> list[Json]:
    """Each kind's rows, by device and then by step. Of its ops, it has only those that are on the page."""
    models = []
    for name, (sizes, parts) in MODELS.items():
        if parts := [part for part in parts if part.op in ops]:
            rows = [
                [[ops[part.op].playing(part, step, place) for part in parts if part.is_in(step)] for step in STEPS]
                for place in devices
            ]
            models.append({"name": name, "sizes": sizes, "rows": rows})
    return models


def _device(place: Environment, cases_by_op: list[list[Json]]) -> Json:
    rates = DEVICE_RATES.get(place.device) or best_seen(
        (Work(case["bytes"], case["flops"]), result["busy"])
        for cases in cases_by_op
        for case in cases
        for result in case["results"]
        if "bytes" in case and "busy" in result
    )
    return {"name": place.model, "arch": place.arch, "rates": rates._asdict() if rates else None}


class _Op:
    """An op that has records but is not imported has no definition."""

    def __init__(self, name: str, stores: Sequence[Store]) -> None:
        self.name = name
        self._definition: OpDefinition | None = KERNELS[name].definition if name in KERNELS else None
        self.stored = read(name, self._definition, stores)
        self._note = "" if self._definition else "Not imported, so its records may be stale: pass --import MODULE."
        self._plans: dict[str, dict[Key, Planned]] = {}
        # By device: its results, and the place of each timed case among the described ones.
        self._results: dict[Environment, Results] = {}
        self._timed: dict[Environment, dict[Key, int]] = defaultdict(dict)

    def describe(self, devices: list[Environment]) -> Json:
        cases = [list(self._cases(place)) for place in devices]
        module = built_in_modules().get(self.name)
        about: Json = {"name": self.name, "family": module.split(".")[-2] if module else "yours", "note": self._note}
        if self._definition:
            spec = self._definition.spec
            about |= {
                "signature": spec.describe(),
                "formula": spec.formula,
                "doc": inspect.getdoc(spec.reference) or "",
                "loops": spec.empty_results is not None,
            }
        return {**about, "cases": cases}

    def playing(self, part: Part, step: Step, place: Environment) -> Json:
        """The described case that is timed nearest to this part of a model's step, and what runs there."""
        row: Json = {"op": self.name, "role": part.role}
        if self._definition:
            spec = self._definition.spec
            for case in part.cases(spec, step):
                if (index := self._timed[place].get(_key(spec, case))) is not None:
                    return row | {"case": index, "runs": self._results[place].choice(case, part.lean)}
        return row

    def _plan(self, device_type: str) -> dict[Key, Planned]:
        if self._definition and device_type not in self._plans:
            spec = self._definition.spec
            try:
                items = plan(spec, device_type)
            except DeclarationError as error:
                items, self._note = [], str(error)
            self._plans[device_type] = {_key(spec, item.case): item for item in items}
        return self._plans.get(device_type, {})

    def _cases(self, place: Environment) -> Iterator[Json]:
        device_type = "cpu" if place.device == "cpu" else "cuda"
        planned = self._plan(device_type)
        results = self._results[place] = Results(self._definition, self.stored, place, device_type)
        recorded: dict[Key, list[Stored]] = defaultdict(list, {key: [] for key in planned})
        for each in self.stored:
            if each.entry.environment.model == place.model:
                recorded[each.entry.kind, tuple(each.entry.dims.items())].append(each)
        for index, (key, found) in enumerate(recorded.items()):
            row = self._case(key, next(iter(recorded))[0], planned.get(key), found, results)
            if any("wall" in result for result in row["results"]):
                self._timed[place][key] = index
            yield row

    def _case(self, key: Key, usual: str, item: Planned | None, found: list[Stored], results: Results) -> Json:
        kind, dims = read_kind(key[0]), dict(key[1])
        spec = self._definition.spec if self._definition else None
        case = item.case if item else kind.case(spec, dims) if spec else None
        tokens = found[0].entry.size.tokens if found or spec is None else spec.tokens(dims)
        fixed = spec.fixed_dims(dims) if spec else {name: size for name, size in dims.items() if size != tokens}
        row: dict[str, Any] = {
            "dtype": kind.dtype,
            "grad": kind.grad,
            "variant": kind.variant(read_kind(usual)),
            "size": Case(dims, {}, {}).size_label(),
            "model": Case(fixed, {}, {}).size_label(),
            "tokens": tokens,
            "timed": bool(item and item.timed) or any(each.entry.timing for each in found),
            "results": results.at(case, item, found),
        }
        if spec and case and any("busy" in result for result in row["results"]):
            row |= work_of(spec, case)._asdict()
            # Only the plan knows a window's width: the dispatch cache says just that there was one.
            if item is None and "window_size=on" in kind.words:
                row["flops"] = None
        return row
