"""The project's tasks. `python dev.py nox -l` lists them, and needs nothing installed."""

import os
import shlex
import shutil
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

import nox

sys.path.insert(0, str(Path(__file__).parent / "tools"))

from bazel_setup import bazel, registry_is_reachable
from environments import BACKENDS, ENVS, ROOT, bench_environment, bench_variables, ensure, overlay, project_variables
from prerequisites import provide

# Sessions use the pinned environments under .envs, which Bazel shares.
nox.options.default_venv_backend = "none"
nox.options.sessions = ["lint", "test"]
RESULTS, SHIPPED = ROOT / "results", ROOT / "reports" / "popcorn" / "reports"
# The exit code of `popcorn merge --check`.
STALE = 4
# Every release whose launcher our kernels call directly.
LEAN_TRITONS = ("3.6.0", "3.7.1", "3.8.0", "3.9.0")


def _popcorn(session: nox.Session, environment: str, *args: str | Path, codes: tuple[int, ...] = (0,)) -> None:
    session.run(ensure(environment), "-m", "popcorn.bench", *args, env=project_variables(), success_codes=codes)


@nox.session
def lint(session: nox.Session) -> None:
    """Runs ruff on all code and mypy on the source. Reports stale evidence, or else checks the support matrix."""
    tools = ensure("tools")
    session.run(tools, "-m", "ruff", "check", ".")
    session.run(tools, "-m", "ruff", "format", "--check", ".")
    session.run(tools, "-m", "mypy", "--python-executable", ensure("core"), env={"PYTHONPATH": None})
    if _evidence_is_stale(session):
        session.warn("Some shipped evidence is stale. The change may land, but `nox -s release` refuses it.")
    else:
        _popcorn(session, "core", "matrix", "--check", ROOT)


def _evidence_is_stale(session: nox.Session) -> bool:
    """Prints what is. Any other fault in the shipped evidence ends the session."""
    command = [str(ensure("core")), "-m", "popcorn.bench", "merge", "--check", str(SHIPPED)]
    code = subprocess.run(command, env=os.environ | project_variables(), check=False).returncode
    if code not in (0, STALE):
        session.error("The shipped evidence is damaged.")
    return code == STALE


@nox.session
def release(session: nox.Session) -> None:
    """Refuses stale evidence, and a support matrix that is out of date."""
    if _evidence_is_stale(session):
        session.error("Measure it on a GPU with `nox -s bench-BACKEND -- --stale`, then run `nox -s merge`.")
    _popcorn(session, "core", "matrix", "--check", ROOT)


@nox.session
def test(session: nox.Session) -> None:
    """Runs every package's tests under Bazel, each backend's in its own environment."""
    _bazel_test(session)


@nox.session
def exhaustive(session: nox.Session) -> None:
    """Runs `test` with the slow tests too."""
    _bazel_test(session, "--test_arg=-m", "--test_arg=", "--test_timeout=3600")


def _bazel_test(session: nox.Session, *options: str) -> None:
    (program, variables), provided = bazel(), provide()
    names = ["core", "tests", *BACKENDS]
    with ThreadPoolExecutor(2) as pool:
        pythons = list(pool.map(ensure, names))
    # In a file, so that a plain `bazel test //...` uses the same settings afterwards.
    flags = [
        f"--repo_env=POPCORN_VENV_{n.upper()}={python.parents[1]}" for n, python in zip(names, pythons, strict=True)
    ]
    flags += [] if registry_is_reachable() else ["--config=offline"]
    flags += [f"--test_env={name}={value}" for name, value in provided.items()]
    (ENVS / "bazelrc").write_text("".join(f"common {shlex.quote(flag)}\n" for flag in flags))
    try:
        session.run(program, "test", *options, *(session.posargs or ["//..."]), env=variables)
    finally:
        _summarise(sorted((ROOT / "bazel-testlogs").glob("**/test.xml")))


def _summarise(reports: list[Path]) -> None:
    counts: Counter[str] = Counter()
    for report in reports:
        for case in ElementTree.parse(report).iter("testcase"):
            tags = {child.tag for child in case}
            counts["failed" if tags & {"failure", "error"} else "skipped" if "skipped" in tags else "passed"] += 1
    print(f"{counts['passed']} passed, {counts['failed']} failed, {counts['skipped']} skipped")


@nox.session
def build(session: nox.Session) -> None:
    """Builds the sdist and the wheel into dist/, then tests installs from the wheel and from git, and the scaffolds."""
    shutil.rmtree(ROOT / "dist", ignore_errors=True)
    session.run(ensure("tools"), "-m", "build", "--no-isolation", "--outdir", ROOT / "dist", ROOT, silent=True)
    tests = ("tests/test_install.py", "tests/test_scaffold.py")
    session.run(ensure("core"), "-m", "pytest", "-q", *tests, env=project_variables())


@nox.session
def cluster(session: nox.Session) -> None:
    """Tests `submit` on a one-node Slurm, which cannot start in Bazel's sandbox."""
    session.run(ensure("core"), "-m", "pytest", "-q", "tests/cluster", env=project_variables() | provide())


def _run_in(session: nox.Session, environment: str, *args: str, first: Path | None = None) -> None:
    path = [*([first] if first else []), project_variables()["PYTHONPATH"], ROOT / "tests" / "support"]
    # Without its bytecode, each process would compile torch again.
    variables = {"PYTHONPATH": os.pathsep.join(map(str, path)), "PYTHONDONTWRITEBYTECODE": None, "OMP_NUM_THREADS": "1"}
    session.run(ensure(environment), *args, env=variables)


@nox.session
def oldest(session: nox.Session) -> None:
    """A quick test of the oldest torch, Triton, transformers and other dependencies that we claim."""
    pull = "tools/tests/test_publish.py::test_what_is_published_comes_back_from_the_printed_revision"
    _run_in(session, "tests-oldest", "-m", "pytest", "-q", "tests/versions", "core/tests/test_calls.py", pull)


@nox.session
@nox.parametrize("end", ["oldest", "newest"], ids=["oldest", "newest"])
def versions(session: nox.Session, end: str) -> None:
    """Tests core, the patch and sharing at each end of the versions that we claim, and compiles every kernel there."""
    wider = ("core/tests", "tests/models/test_patch.py", "tools/tests/test_pull.py", "tools/tests/test_publish.py")
    _run_in(session, f"tests-{end}", "-m", "pytest", "-q", *(session.posargs or ["tests/versions", *wider]))
    _run_in(session, f"tests-{end}", "backends/popcorn/tests/any_release.py")


@nox.session
@nox.parametrize("release", LEAN_TRITONS, ids=LEAN_TRITONS)
def tritons(session: nox.Session, release: str) -> None:
    """Tests the launch path under each release of Triton that it knows, and compiles every kernel with it."""
    triton = overlay(f"triton=={release}")
    _run_in(session, "core", "-m", "pytest", "-q", "-m", "", "backends/popcorn/tests/test_launch.py", first=triton)
    _run_in(session, "core", "backends/popcorn/tests/any_release.py", first=triton)


@nox.session
def models(session: nox.Session) -> None:
    """Compares the model types after --, patched and unpatched. With none, all, and rewrites docs/model-types.md."""
    arguments = session.posargs or ["--write", "docs/model-types.md"]
    session.run(ensure("tests"), "tests/models/sweep.py", *arguments, env=project_variables())


@nox.session
def cards(session: nox.Session) -> None:
    """Compiles every tile of Popcorn's own kernels for every card, with no GPU, and holds it to that card's limits."""
    script, arguments = "backends/popcorn/tests/ahead_of_time.py", session.posargs or ["sweep:all"]
    session.run(ensure("popcorn"), script, *arguments, env=project_variables() | {"TRITON_INTERPRET": "0"})


@nox.session
def lock(session: nox.Session) -> None:
    """Pins every requirements.in into its requirements.txt, or those of the environments after --."""
    session.run(ensure("tools"), "tools/lock.py", *session.posargs)


@nox.session
def merge(session: nox.Session) -> None:
    """Merges results/* into the shipped evidence, drops what they replace, and rewrites the support matrix."""
    folders = session.posargs or [str(path.parent) for path in sorted(RESULTS.glob("*/records"))]
    if not folders:
        session.log("results/ is empty, so the shipped evidence is only checked")
    else:
        _popcorn(session, "core", "merge", *folders, "--out", SHIPPED)
    # Until it is measured again, a stale record says what to measure, and its timing is a hint.
    if not _evidence_is_stale(session):
        _popcorn(session, "core", "merge", SHIPPED, "--out", SHIPPED, "--prune")
    _popcorn(session, "core", "matrix", "--write", ROOT)


@nox.session
def benchmarks(session: nox.Session) -> None:
    """Measures dispatch's own overheads against their targets, and fails on a miss."""
    command = ["-m", "pytest", "-q", "-s", "tests/benchmarks", *session.posargs]
    session.run(ensure("core"), *command, env=project_variables())


def _bench_session(backend: str) -> None:
    def bench(session: nox.Session) -> None:
        probe = "import sys, torch; sys.exit(not torch.cuda.is_available())"
        if subprocess.run([ensure(backend), "-c", probe], check=False).returncode:
            manifest = f"import sys, popcorn.backends.{backend} as b; sys.exit('cpu' not in b.MANIFEST.devices)"
            if subprocess.run([ensure(backend), "-c", manifest], env=project_variables(), check=False).returncode:
                session.skip(f"This machine has no CUDA GPU, and {backend} needs one. Nothing was measured.")
            session.warn(f"This machine has no CUDA GPU, so {backend} is measured on the CPU.")
        # A kernel that fails is a result, not a failure of the session.
        arguments = ["fill", "--backend", backend, "--out", str(RESULTS / backend), *session.posargs]
        session.env.update(bench_variables(backend))
        _popcorn(session, bench_environment(backend), *arguments, codes=(0, 1))

    bench.__doc__ = f"Measures {backend} in its own environment, into results/{backend}. Arguments after -- go to fill."
    nox.session(name=f"bench-{backend}")(bench)


for name in BACKENDS:
    _bench_session(name)
