import importlib.util
import os
import sys

import pytest


@pytest.fixture(autouse=True)
def local_cache(tmp_path, monkeypatch):
    """Each test starts as a new process would: an empty local cache, no decisions, and no warning given yet."""
    from popcorn.dispatch import notices, registry
    from popcorn.dispatch.objective import Objective
    from popcorn.dispatch.settings import settings

    monkeypatch.setenv("POPCORN_CACHE_DIR", str(tmp_path / "cache"))
    for variable in ("VALIDATE", "BENCH", "SKIP_REPORTS", "OBJECTIVE", "FROZEN", "TRACE", "UNSLOTH"):
        monkeypatch.delenv(f"POPCORN_{variable}", raising=False)
    for name, value in {"process_objective": Objective(), "frozen": None, "traces": (), "_variables": {}}.items():
        monkeypatch.setattr(settings, name, value)
    monkeypatch.setattr(notices, "_given", set())
    before = {name: (op, op.subject.implementations) for name, op in registry._loaded.items()}
    for op, _ in before.values():
        op._router.look()
        op._router.chooser.seen.clear()
    yield tmp_path / "cache"
    for op, implementations in before.values():
        op.subject.implementations = implementations
    for name, op in list(registry._loaded.items()):
        if name not in before and not op.subject.built_in:
            del registry._loaded[name]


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
