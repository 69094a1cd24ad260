"""A user's records and frozen choices from b6f8b4c count where that release could show the code to be the same."""

import contextlib
import importlib
import json
import shutil
from pathlib import Path

import plugging
import pytest
import torch
from edits import HARMFUL, imported, write

import popcorn
from popcorn.evidence.environment import environment_of
from popcorn.evidence.fingerprints import released
from popcorn.evidence.fingerprints.live import LiveFingerprint
from popcorn.evidence.fingerprints.static import adapter_fingerprint
from popcorn.evidence.store import Store

FIXTURE = Path(__file__).parent / "fixtures" / "user-b6f8b4c"


@contextlib.contextmanager
def project(folder, file="mine.py", old="", new=""):
    shutil.copytree(FIXTURE, folder / "site")
    path = folder / "site" / file
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))
    header, *choices = map(json.loads, (FIXTURE / "frozen.jsonl").read_text().splitlines())
    lines = [header, *(choice | {"arch": environment_of(torch.device("cpu")).arch} for choice in choices)]
    (folder / "frozen.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    with plugging.on_path(folder / "site") as site:
        plugging.restart(site)
        module = importlib.import_module("mine")
        popcorn.load_frozen(folder / "frozen.jsonl")
        yield module


def fresh(op):
    records = Store(FIXTURE, read_only=True).records("cube")
    assert {record.impl for record in records} == {"torch", "plain", "numpy", "delegating", "acme"}
    return {record.impl for record in records if op.definition.staleness(record) is None}


def frozen_choice(module, name):
    return module.cube.explain(torch.randn(256, module.WIDTHS[name])).backend


@pytest.mark.filterwarnings("error")
def test_unchanged_code_keeps_its_passes_and_its_frozen_choices(tmp_path):
    with project(tmp_path) as module:
        assert fresh(module.cube) == {"torch", "plain", "acme"}
        assert [frozen_choice(module, name) for name in ("plain", "acme")] == ["plain", "acme"]


@pytest.mark.parametrize("name", ["numpy", "delegating"])
def test_a_choice_that_cannot_be_shown_unchanged_still_runs_but_warns(name, tmp_path):
    with project(tmp_path) as module, pytest.warns(popcorn.UnvalidatedWarning, match="may have changed after"):
        assert frozen_choice(module, name) == name


@pytest.mark.parametrize(
    ("edit", "name", "left"),
    [
        (("mine.py", "POWER = 3", "POWER = 2"), "plain", {"torch", "acme"}),
        (("acme/ops.py", "* x", "+ x"), "acme", {"torch", "plain"}),
        (("mine.py", "row**3", "row**2"), "plain", set()),
    ],
)
def test_changed_code_does_not(edit, name, left, tmp_path):
    with project(tmp_path, *edit) as module:
        assert fresh(module.cube) == left
        with pytest.raises(popcorn.DispatchError, match="freeze again"):
            frozen_choice(module, name)


def test_a_plug_ins_old_pass_does_not_cover_a_split(tmp_path):
    with project(tmp_path, "acme/__init__.py", "adapters=", 'splits="ops:SPLITS", adapters=') as module:
        assert fresh(module.cube) == {"torch", "plain"}


def test_no_old_value_vouches_for_an_edit_that_it_could_not_see(tmp_path):
    def former(name, edited):
        with imported(write(tmp_path / f"{list(HARMFUL).index(name)}-{edited}", HARMFUL[name], edited)) as module:
            in_memory = released.of_objects(LiveFingerprint(module.entry), module.entry)()
            by_name = adapter_fingerprint("project.main.entry", None, "op", "project").by_name
            return in_memory, released.of_adapter("project.main.entry", "project", not by_name)

    pairs = {name: list(zip(former(name, False), former(name, True), strict=True)) for name in HARMFUL}
    unseen = [(name, at) for name in HARMFUL for at, (one, two) in enumerate(pairs[name]) if one.value == two.value]
    assert len(unseen) > 12
    vouched = [(name, at) for name, at in unseen if pairs[name][at][1].proves(pairs[name][at][0].value)]
    assert vouched == []
