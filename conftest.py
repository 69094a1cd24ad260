import importlib.util
import os
import sys

import pytest


@pytest.fixture(autouse=True)
def local_cache(tmp_path, monkeypatch):
    """Each test starts as a new process would: an empty local cache, no decisions, and no warning given yet."""
    from popcorn import notices
    from popcorn.call.first_use import first_use
    from popcorn.call.settings import settings
    from popcorn.implementations import catalog
    from popcorn.selection.objective import Objective

    monkeypatch.setenv("POPCORN_CACHE_DIR", str(tmp_path / "cache"))
    for variable in ("VALIDATE", "BENCH", "SKIP_REPORTS", "OBJECTIVE", "FROZEN", "TRACE", "UNSLOTH"):
        monkeypatch.delenv(f"POPCORN_{variable}", raising=False)
    monkeypatch.setenv("POPCORN_CHECK_ON_FIRST_USE", "0")
    first_use.reset()
    first_use.forecasts.clear()
    for name, value in {"process_objective": Objective(), "frozen": None, "traces": (), "_variables": {}}.items():
        monkeypatch.setattr(settings, name, value)
    monkeypatch.setattr(notices, "_given", set())
    before = {name: (op, op.definition.implementations) for name, op in catalog.loaded.items()}
    for op, _ in before.values():
        op._router.look()
        op._router.chooser.ranker.seen.clear()
    yield tmp_path / "cache"
    for op, implementations in before.values():
        op.definition.implementations = implementations
    for name, op in list(catalog.loaded.items()):
        if name not in before and not op.definition.built_in:
            del catalog.loaded[name]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Any test may reach Inductor, so the want of its compiler is told by the error."""
    try:
        return (yield)
    except Exception as error:
        if "C++ compiler" in str(error):
            importlib.import_module("provided").provided("compiler", default="on the PATH")
        raise


def pytest_collection_finish(session):
    """Triton picks its mode when it is imported, and torch imports it on its own, so this comes before any test."""
    import torch

    wanted = any("triton_device" in item.fixturenames for item in session.items)
    if wanted and importlib.util.find_spec("triton") and not torch.cuda.is_available():
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TRITON_INTERPRET", "1")
            importlib.import_module("interpreter").complete()


@pytest.fixture
def triton_device(monkeypatch):
    """The GPU, or the CPU under Triton's interpreter."""
    import torch

    if torch.cuda.is_available():
        return torch.device("cuda", 0)
    if "triton" in sys.modules and type(sys.modules["triton"].language.sum).__name__ == "JITFunction":
        stop = pytest.fail if "TEST_SRCDIR" in os.environ else pytest.skip
        stop("a test module imported Triton without its interpreter: run this file alone")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    return torch.device("cpu")


class Hopper:
    """Chooses as a GPU would, from the shipped evidence. A stale pass counts here: refusing it is the release's job."""

    def __init__(self, monkeypatch):
        from popcorn.implementations.definition import OpDefinition

        def staleness(definition, entry, real=OpDefinition.staleness):
            return None if entry.status == "pass" else real(definition, entry)

        self._patch = monkeypatch.setattr
        self._patch(OpDefinition, "staleness", staleness)
        self._patch("popcorn.implementations.backends.device_refusal", lambda manifest, device: None)
        self._choosers = {}

    def explain(self, name, case, criteria=None, arch="sm_90", libraries=None):
        import torch

        from popcorn import KERNELS
        from popcorn.call.chooser import Chooser
        from popcorn.evidence.environment import Environment

        place = Environment("Another GPU", "Another GPU", arch, "2.13.0", "3.7.1")
        versions = {"torch": "2.13.0", "triton": "3.7.1"} | (libraries or {})
        self._patch("popcorn.implementations.backends.library_version", lambda names: versions.get(names[0]))
        for module in ("selection.candidates", "selection.ranker", "call.first_use"):
            self._patch(f"popcorn.{module}.environment_of", lambda device: place)
        chooser = self._choosers.setdefault((name, arch, str(versions)), Chooser(KERNELS[name].definition))
        return chooser.explain(case, torch.device("cuda", 0), None, criteria)


@pytest.fixture
def hopper(monkeypatch):
    return Hopper(monkeypatch)
