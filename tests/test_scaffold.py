"""Runs `popcorn new` on copies of the checkout, which Bazel's sandbox hides. `nox -s build` runs this."""

import os
import runpy
import shutil
import subprocess
import sys
import tomllib
from collections import defaultdict
from pathlib import Path
from unittest import mock

import pytest

from popcorn.bench.cli import main

ROOT = Path(__file__).resolve().parent.parent
TOOLS = ROOT / ".envs" / "tools" / "bin" / "python"
LISTINGS = ["MODULE.bazel", "pyproject.toml", "tests/BUILD.bazel"]
OP, BACKEND = "scaffolded_op".ljust(40, "x"), "scaffolded_backend".ljust(40, "x")


def copy_of(names, folder):
    for name in filter(lambda name: (ROOT / name).is_file(), names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(ROOT / name, folder / name)
    return folder


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def run(*command, cwd, **variables):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    result = subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def new(folder, *words):
    return main(["new", *words, "--checkout", str(folder)])


@pytest.fixture(scope="module")
def scaffolded(tmp_path_factory):
    """A whole copy with an op and a backend at the shortest and the longest names, and the Python files written."""
    names = run("git", "ls-files", "--cached", "--others", "--exclude-standard", "-z", cwd=ROOT).split("\0")
    folder = copy_of(names, tmp_path_factory.mktemp("checkout"))
    for words in (["op", OP], ["op", "zz", "--family", "norm"], ["backend", BACKEND], ["backend", "zz"]):
        assert new(folder, *words) == 0
    return folder, sorted(name for name in contents(folder).keys() - names if name.endswith(".py"))


@pytest.fixture
def small(tmp_path):
    """Only what the command reads."""
    names = ("activation/__init__", "norm/__init__", "norm/rms_norm")
    kernels = [f"kernels/popcorn/kernels/{name}.py" for name in names]
    others = [
        "core/popcorn/errors.py",
        "core/requirements.txt",
        "backends/liger/BUILD.bazel",
        "kernels/tests/test_nn.py",
    ]
    return copy_of([*LISTINGS, *kernels, *others], tmp_path / "checkout")


def test_the_files_pass_lint(scaffolded, tmp_path):
    folder, written = scaffolded
    assert len(written) == 10
    run(TOOLS, "-m", "ruff", "check", *written, cwd=folder)
    run(TOOLS, "-m", "ruff", "format", "--check", *written, cwd=folder)
    # Without the cache that `nox -s lint` leaves, mypy has to read all of torch.
    if (ROOT / ".mypy_cache").exists():
        shutil.copytree(ROOT / ".mypy_cache", tmp_path / "mypy")
    source = [name for name in written if "/tests/" not in name]
    options = ["--python-executable", sys.executable, "--cache-dir", tmp_path / "mypy"]
    run(TOOLS, "-m", "mypy", *options, *source, cwd=folder)


def test_their_own_tests_and_those_of_every_op_pass(scaffolded):
    folder, _ = scaffolded
    variables = runpy.run_path(folder / "tools" / "environments.py")["project_variables"]()
    files = [f"kernels/tests/test_{OP}.py", "kernels/tests/test_declarations.py", f"backends/{BACKEND}"]
    report = run(sys.executable, "-m", "pytest", "-v", "-k", "scaffolded", *files, cwd=folder, **variables)
    passed = [line for line in report.splitlines() if "PASSED" in line]
    assert all(any(line.startswith(file) for line in passed) for file in files) and "SKIPPED" not in report


def calls_in(path):
    """The keywords of each call in a Bazel file, by function. Starlark is a subset of Python."""
    functions = defaultdict(mock.MagicMock)
    functions["use_repo_rule"].return_value = functions["venv"]
    names = (
        "module",
        "bazel_dep",
        "use_repo_rule",
        "load",
        "glob",
        "py_library",
        "pytest_test",
        "pytest_files",
        "backend",
    )
    runpy.run_path(path, {name: functions[name] for name in names})
    return {name: [call.kwargs for call in function.call_args_list] for name, function in functions.items()}


def test_nox_bazel_and_mypy_know_the_backend(scaffolded):
    folder, _ = scaffolded
    environments = runpy.run_path(folder / "tools" / "environments.py")
    assert BACKEND in environments["BACKENDS"] and environments["_pins"](BACKEND) == environments["_pins"]("core")
    venv = {"name": f"venv_{BACKEND}", "requirements": f"//backends/{BACKEND}:requirements.txt"}
    assert venv in calls_in(folder / "MODULE.bazel")["venv"]
    assert calls_in(folder / "backends" / BACKEND / "BUILD.bazel")["backend"] == [{"name": BACKEND}]
    assert f"//backends/{BACKEND}" in calls_in(folder / "tests" / "BUILD.bazel")["pytest_test"][0]["deps"]
    mypy = tomllib.loads((folder / "pyproject.toml").read_text())["tool"]["mypy"]
    assert {f"backends/{name}" for name in environments["BACKENDS"]} <= set(mypy["mypy_path"].split(":"))


@pytest.mark.parametrize("kind", ["op", "backend"])
def test_it_finds_the_checkout_from_inside_and_names_every_file_that_it_changed(kind, small, monkeypatch, capsys):
    for name in LISTINGS:
        (small / name).write_bytes((small / name).read_bytes().replace(b"\n", b"\r\n"))
    before = contents(small)
    monkeypatch.chdir(small / "kernels")
    assert main(["new", kind, "fresh"]) == 0
    said, after = capsys.readouterr().out, contents(small)
    changed = {name for name, content in after.items() if content is not False and content != before.get(name)}
    assert {line.split()[1] for line in said.splitlines() if line.startswith(("  wrote", "  edited"))} == changed
    assert sorted(changed & before.keys()) == (LISTINGS if kind == "backend" else []) and "Next:" in said
    assert all(after[name].count(b"\n") == after[name].count(b"\r\n") for name in LISTINGS)


def test_a_backend_that_was_deleted_is_not_listed_twice(small):
    assert new(small, "backend", "fresh") == 0
    first = contents(small)
    shutil.rmtree(small / "backends" / "fresh")
    assert new(small, "backend", "fresh") == 0 and contents(small) == first


BAD_NAMES = ["", "x", "Upper", "9lives", "a-b", "_hidden", "../up", "{outside}/up", "a/b", "ab\n", "né", "x" * 41]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        *(([kind, name], "a name is 2 to 40 of") for kind in ("op", "backend") for name in BAD_NAMES),
        *(([kind, name], "keyword or a built-in") for kind in ("op", "backend") for name in ("class", "float")),
        *(([kind, "torch"], "is reserved") for kind in ("op", "backend")),
        (["op", "widened"], "is reserved"),
        (["op", "conftest"], "pytest would take"),
        (["op", "norm"], "is a family"),
        (["op", "rms_norm"], "already exists, in kernels/popcorn/kernels/norm/rms_norm.py"),
        (["op", "nn"], "kernels/tests/test_nn.py already exists"),
        (["op", "fresh", "--family", "../.."], "unknown family"),
        (["backend", "liger"], "already exists, in backends/liger"),
        (["backend", "tools"], "is reserved"),
    ],
)
def test_a_bad_or_taken_name_is_refused_and_changes_nothing(words, message, small, capsys):
    before = contents(small.parent)
    words = [word.format(outside=small.parent) for word in words]
    assert new(small, *words) == 2 and message in capsys.readouterr().err
    assert contents(small.parent) == before


def test_a_folder_that_is_no_checkout_is_refused(small, tmp_path, monkeypatch, capsys):
    before = contents(tmp_path)
    monkeypatch.chdir(tmp_path)
    assert main(["new", "op", "fresh"]) == new(small / "core", "op", "fresh") == new("missing", "backend", "fresh") == 2
    assert capsys.readouterr().err.count("is not a checkout of Popcorn") == 3 and contents(tmp_path) == before


@pytest.mark.parametrize("listing", LISTINGS)
def test_a_build_file_of_another_shape_is_refused(listing, small, capsys):
    (small / listing).write_text("# rewritten\n")
    before = contents(small)
    assert new(small, "backend", "fresh") == 2 and f"{listing} does not list" in capsys.readouterr().err
    assert contents(small) == before


@pytest.mark.parametrize(("fault", "code"), [(OSError("the disk is full"), 3), (KeyboardInterrupt(), 130)])
def test_a_fault_at_the_last_write_undoes_the_others(fault, code, small, monkeypatch):
    before, replace = contents(small), Path.replace

    def failing(self, target):
        if target.name == "pyproject.toml":
            assert (small / "MODULE.bazel").read_bytes() != before["MODULE.bazel"]
            raise fault
        return replace(self, target)

    monkeypatch.setattr(Path, "replace", failing)
    assert new(small, "backend", "fresh") == code and contents(small) == before
