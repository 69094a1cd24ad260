"""The one screen of `popcorn info`: each backend, the ops that it will run here, and what to do next."""

from collections import defaultdict
from collections.abc import Iterator

import torch

from popcorn import KERNELS, Op
from popcorn.bench.terminal import one_line, say
from popcorn.call.chooser import current_criteria
from popcorn.call.first_use import first_use
from popcorn.call.settings import settings
from popcorn.declare.manifest import Manifest
from popcorn.declare.plan import dims_for, usual_case
from popcorn.errors import DeclarationError
from popcorn.evidence.environment import environment_of
from popcorn.evidence.index import Entries, entries_in
from popcorn.evidence.record import REFERENCE
from popcorn.evidence.store import Store, switched_on
from popcorn.implementations import backends
from popcorn.selection.ranker import Ranker

_TOKENS = 4096


def show(device: torch.device, stores: list[Store]) -> None:
    place, dtype = environment_of(device), "float32" if device.type == "cpu" else "bfloat16"
    runs: dict[str, list[str]] = defaultdict(list)
    passed: set[str] = set()
    for op in KERNELS.values():
        entries = [each for each in entries_in(stores, op.name) if each[0].environment.is_gpu == place.is_gpu]
        here = (entry for entry, _ in entries if entry.environment.arch == place.arch)
        passed |= {entry.impl.partition(":")[0] for entry in here if entry.status == "pass"}
        runs[_backend_for(op, entries, device, dtype) if entries else REFERENCE].append(op.name)

    rows = {REFERENCE: (place.torch, "ready")}
    for name, manifest in backends.manifests().items():
        rows[name] = backends.library_version(manifest.distributions) or "-", _state(manifest, device)
    rows |= {name: ("-", "ready") for name in runs if name not in rows}
    names, versions = max(map(len, rows)), max(len(version) for version, _ in rows.values())
    say(f"\nWhat runs each op, when training at {_TOKENS:,} tokens in {dtype}:")
    for name, (version, state) in rows.items():
        if ops := runs[name]:
            state = f"ready, runs {len(ops)} of {len(KERNELS)}: {', '.join(ops)}"
        say(one_line(f"  {name:<{names}}  {version:<{versions}}  ", state))
    say("\nNext:\n" + "\n".join(f"  {advice}" for advice in _advice(passed, first_use.serves(device))))


def _backend_for(op: Op, entries: Entries, device: torch.device, dtype: str) -> str:
    spec = op.spec
    try:
        case = usual_case(spec, dims_for(spec, _TOKENS, next(iter(spec.sizes.models), {})), dtype, grad=True)
    except DeclarationError:
        return REFERENCE
    ranker = Ranker(op.definition, op.definition.evidence_from(entries))
    nominees = ranker.nominees(case, device, current_criteria()) if first_use.serves(device) else []
    return (
        nominees[0].backend if nominees else ranker.explain(case, device, current_criteria()).backend.partition(":")[0]
    )


def _state(manifest: Manifest, device: torch.device) -> str:
    if backends.library_version(manifest.distributions) is None:
        return f"{manifest.distributions[0]} is not installed"
    if refusal := backends.install_refusal(manifest) or backends.device_refusal(manifest, device):
        return refusal.reason
    return "ready, on request" if manifest.on_request else "ready"


def _advice(passed: set[str], checks_on_first_use: bool) -> Iterator[str]:
    """`passed` has the backends that have passed a check on this architecture."""
    if settings.frozen:
        yield f"The choices in {settings.frozen.path} are frozen, and overrule those above."
    if switched_on("POPCORN_SKIP_REPORTS"):
        yield "POPCORN_SKIP_REPORTS is set, so the shipped evidence is not used."
    if not passed and checks_on_first_use:
        yield "No evidence for this GPU yet: each kernel is checked here when a call first needs it."
    elif not passed:
        yield "No evidence for this device: calls run the reference until `popcorn fill`."
    wanted = [each for name, each in backends.manifests().items() if name in passed and not each.on_request]
    if missing := [each.distributions[0] for each in wanted if backends.install_refusal(each)]:
        yield f"For more kernels, install {', '.join(missing)}."
    yield "`popcorn.patch(model)` puts these kernels into a Hugging Face model."
    yield "`popcorn explain OP` says why, and `popcorn info --full` how to install each."
