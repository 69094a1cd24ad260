import importlib
import sys
import types

import pytest
from toy import inputs, new_op, store_times

import popcorn
from popcorn.declare.manifest import Manifest

pytestmark = pytest.mark.filterwarnings("ignore::popcorn.UnvalidatedWarning")
LIBRARY = "a_library_that_patches_others"
MANIFEST = Manifest("heavy", (LIBRARY,), "", ("cpu",), "", on_request=LIBRARY)
x, weight = inputs()


@pytest.fixture
def op(tmp_path, monkeypatch):
    """Its backend "heavy" imports a library when it is loaded, as an adapter does."""
    (tmp_path / f"{LIBRARY}.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("POPCORN_HEAVY", raising=False)
    op = new_op("heavy", "light")
    op.definition.implementations.pop("inductor", None)
    heavy = op.definition.named("heavy")
    function = heavy.load()
    heavy.manifest, heavy.load = MANIFEST, lambda: importlib.import_module(LIBRARY) and function
    yield op
    sys.modules.pop(LIBRARY, None)


def last_run(op, **choices):
    op(x, weight, **choices)
    return op.calls[-1]


def test_the_fastest_backend_stays_out_and_explain_says_how_to_ask_for_it(op):
    store_times(op, torch=100, light=50, heavy=10)
    assert last_run(op) == "light" and LIBRARY not in sys.modules
    (line,) = (line for line in str(op.explain(x, weight)).splitlines() if "out:" in line)
    assert all(part in line for part in (f"importing {LIBRARY}", "POPCORN_HEAVY=1", "backend='heavy'"))
    assert "heavy" in op.available_backends() and LIBRARY not in sys.modules


@pytest.mark.parametrize("request_by", ["import", "variable", "forcing"])
def test_a_later_request_reaches_a_call_that_was_already_decided(op, request_by, monkeypatch):
    store_times(op, torch=100, light=50, heavy=10)
    assert last_run(op) == "light"
    if request_by == "import":
        importlib.import_module(LIBRARY)
    elif request_by == "variable":
        monkeypatch.setenv("POPCORN_HEAVY", "1")
    else:
        assert last_run(op, backend="heavy") == "heavy"
    op._router.next_look = 0.0
    assert last_run(op) == "heavy"


def test_only_a_module_that_was_really_imported_counts(op, monkeypatch):
    store_times(op, torch=100, heavy=10)
    monkeypatch.setenv("POPCORN_HEAVY", "0")
    sys.modules[LIBRARY] = None
    assert op.explain(x, weight).backend == "torch"
    sys.modules[LIBRARY] = types.ModuleType(LIBRARY)
    assert op.explain(x, weight).backend == "heavy"


def test_measuring_leaves_it_out_unless_it_is_named(op):
    op(x, weight, validate=True)
    op(x, weight, bench=True)
    assert {record.impl for record in op.validate(x, weight)} == {"light"}
    assert "heavy" not in op.calls and LIBRARY not in sys.modules
    assert {(record.impl, record.status) for record in op.validate(x, weight, backend="heavy")} == {("heavy", "pass")}


def test_a_forced_call_is_validated(op):
    op(x, weight, backend="heavy", validate=True)
    (heavy,) = (each for each in op.explain(x, weight).candidates if each.impl.name == "heavy")
    assert heavy.admitted_by


def test_with_nothing_else_to_check_the_error_gives_the_reason(op):
    del op.definition.implementations["light"]
    with pytest.raises(popcorn.DispatchError, match=r"nothing to check(?s:.*)heavy is used only on request"):
        op.validate(x, weight)
