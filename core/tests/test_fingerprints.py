import importlib
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import plugging
import pytest
from edits import HARMFUL, HARMLESS, files, imported, write

from popcorn.evidence.fingerprints.live import LiveFingerprint
from popcorn.evidence.fingerprints.static import adapter_fingerprint


def live(folder):
    with imported(folder) as module:
        return LiveFingerprint(module.entry).value


def static(folder):
    with plugging.on_path(folder):
        value = adapter_fingerprint("project.main.entry", None, "op", "project").value
        assert "project.main" not in sys.modules
        return value


def before_and_after(route, project, folder):
    assert files(project, False) != files(project, True)
    return [route(write(folder / str(edited), project, edited)) for edited in (False, True)]


@pytest.mark.parametrize("route", [live, static])
@pytest.mark.parametrize("edit", HARMLESS)
def test_a_harmless_edit_leaves_it_alone(edit, route, tmp_path):
    before, after = before_and_after(route, HARMLESS[edit], tmp_path)
    assert before == after


@pytest.mark.parametrize("route", [live, static])
@pytest.mark.parametrize("edit", HARMFUL)
def test_a_harmful_edit_changes_it(edit, route, tmp_path):
    before, after = before_and_after(route, HARMFUL[edit], tmp_path)
    assert before != after


def every_value(folder):
    projects = {name: write(Path(folder, str(at)), text) for at, (name, text) in enumerate(HARMFUL.items())}
    return {name: [live(project), static(project)] for name, project in projects.items()}


def test_unchanged_code_has_one_value_in_every_process_and_folder(tmp_path):
    script = "import json, sys, test_fingerprints as t; print(json.dumps(t.every_value(sys.argv[1])))"
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONHASHSEED": "random"}
    there = subprocess.run([sys.executable, "-c", script, tmp_path / "b"], env=env, stdout=subprocess.PIPE, check=True)
    assert json.loads(there.stdout) == every_value(tmp_path / "a")


def test_values_closed_over_count_as_they_were_at_registration():
    def make(factor, calls):
        lock = threading.Lock()
        return lambda x: lock.locked() or calls.append(x) or x * factor

    calls = []
    early = LiveFingerprint(make(1.0, calls))
    calls.append(0)
    assert early.value == LiveFingerprint(make(1.0, [])).value != LiveFingerprint(make(1.01, [])).value


TAKEN = "from popcorn.evidence.fingerprints.live import LiveFingerprint\ntaken = LiveFingerprint(entry)\n"


@pytest.mark.parametrize(
    ("above", "below"),
    [
        ("def entry(x):\n    return f(x)\n", "def f(x):\n    return <<x|-x>>"),
        ("K = 1\ndef entry(x):\n    return x * K\n", "K = <<2|3>>"),
        ("T = {}\ndef entry(x):\n    return T[0](x)\n", "T[0] = lambda x: <<x|-x>>"),
        (
            "@torch.library.custom_op('edits::late', mutates_args=())\n"
            "def entry(x: torch.Tensor) -> torch.Tensor:\n    return x.clone()\n",
            "entry.register_autograd(lambda ctx, g: <<g|-g>>)",
        ),
    ],
)
def test_what_the_module_does_after_the_registration_counts(above, below, tmp_path):
    def taken(folder):
        with imported(folder) as module:
            return module.taken.value

    before, after = before_and_after(taken, above + TAKEN + below, tmp_path)
    assert before != after


def test_counters_and_caches_that_a_call_fills_do_not(tmp_path):
    source = "N, C = 0, {}\ndef entry(x):\n    global N\n    N += 1\n    return C.setdefault(N, x)\n" + TAKEN
    with imported(write(tmp_path, source)) as module:
        unused = LiveFingerprint(module.entry).value
        module.entry(1)
        assert module.taken.value == unused


def test_code_in_memory_does_not_pass_for_its_edited_file(tmp_path):
    with imported(write(tmp_path, HARMFUL["arithmetic"])) as module:
        write(tmp_path, HARMFUL["arithmetic"] + "\n", edited=True)
        running = LiveFingerprint(module.entry).value
    assert running != live(tmp_path)


def test_code_that_cannot_be_followed_is_never_taken_for_the_same(tmp_path):
    write(tmp_path, "import importlib\ndef entry(x):\n    return importlib.import_module(x).f()")
    assert live(tmp_path) != live(tmp_path)


def test_an_installed_library_counts_by_its_release_and_stays_unimported(tmp_path):
    def with_library(checksum):
        site = tmp_path / checksum / "site-packages"
        with plugging.on_path(write(site, "def entry(x):\n    import vendored\n    return vendored.f(x)")):
            listed = {"vendored.py": "raise SystemExit", "v-1.dist-info/RECORD": f"vendored.py,sha256={checksum},1\n"}
            plugging.install(site, "v", {}, listed)
            return LiveFingerprint(importlib.import_module("project.main").entry).value

    assert with_library("one") != with_library("two")


def test_the_values_are_the_same_on_every_python_and_torch(tmp_path):
    """Seen on Python 3.11 and 3.12. If these change, so do stored fingerprints, and the released table is void."""
    names = ("locals", "annotations", "import aliases and order", "a class's name", "an error's message")
    projects = [HARMLESS[name] for name in names] + [
        HARMFUL["two lambdas on a line"],
        HARMFUL["a named tuple's fields"],
    ]
    folders = [write(tmp_path / str(at), project) for at, project in enumerate(projects)]
    values = "".join(route(folder)[:4] for folder in folders for route in (live, static))
    assert values == "7592ac1bb96f10cc3e08e530e307dcc846201ad96c3c045b40ae664b"
