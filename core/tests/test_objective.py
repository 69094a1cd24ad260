import json
import threading
from pathlib import Path

import pytest
import torch
from jaxtyping import Float
from torch import Tensor
from toy import inputs, new_op, record, scale, store, store_times

import popcorn
from popcorn.declare.manifest import Caution
from popcorn.evidence.record import Timing

pytestmark = pytest.mark.filterwarnings("ignore::popcorn.UnvalidatedWarning")
x, weight = inputs()


def trade_off():
    """`hoarder` has the lowest peak, but holds the most for the backward."""
    op = new_op("fast", "middling", "small", "hoarder")
    figures = {"torch": (100, 900, 0), "fast": (10, 800, 0), "middling": (11, 500, 0), "small": (50, 200, 0)}
    figures["hoarder"] = (40, 150, 150)
    store(op, *(record(op, n, us=Timing(us, 0, None, None, peak, held)) for n, (us, peak, held) in figures.items()))
    return op


def test_each_objective_picks_its_own_winner_and_blocks_nest():
    op = trade_off()
    op(x, weight)
    with popcorn.objective("memory"):
        op(x, weight)
        with popcorn.objective("memory", slowdown=1.2):
            op(x, weight)
        elsewhere = threading.Thread(target=op, args=(x, weight))
        elsewhere.start()
        elsewhere.join()
        assert "lost on memory" in repr(op.explain(x, weight))
    popcorn.set_objective("memory")
    op(x, weight)
    with popcorn.objective("time"):
        op(x, weight)
    assert op.calls == ["fast", "small", "middling", "fast", "small", "fast"]


@pytest.mark.parametrize(("text", "winner"), [("Memory", "small"), (" memory : 1.2", "middling"), ("", "fast")])
def test_the_variable_sets_the_objective(text, winner, monkeypatch):
    op = trade_off()
    monkeypatch.setenv("POPCORN_OBJECTIVE", text)
    assert op.explain(x, weight).backend == winner


def test_a_wrong_objective_is_named(monkeypatch):
    for arguments in [("speed",), ("memory", 0.1), ("memory", float("nan")), ("time", 2), ("memory", "1.1")]:
        with pytest.raises(popcorn.ArgumentError, match="objective"):
            popcorn.objective(*arguments)
    op = new_op()
    monkeypatch.setenv("POPCORN_OBJECTIVE", "memory:lots")
    for _ in range(2):
        with pytest.raises(popcorn.ArgumentError, match=r"POPCORN_OBJECTIVE: .*memory:lots"):
            op(x, weight)


def test_memory_is_measured_on_a_cpu():
    @popcorn.register_kernel()
    def fourth_power(x: Float[Tensor, "... hidden"]):
        return x * x * x * x

    fourth_power.register("whole")(lambda x: x**4)
    leaf = torch.randn(64, 256, requires_grad=True)
    held = {each.impl: each.timing.held_bytes for each in fourth_power.benchmark(leaf, backend="whole")}
    assert held == {"torch": 3 * leaf.nbytes, "whole": leaf.nbytes}


def test_what_fits_beats_a_reference_that_ran_out_of_memory():
    op = new_op("a", "b")
    store(op, record(op, "torch", status="oom"), record(op, "a", us=9), record(op, "b", us=5))
    assert op.explain(x, weight).backend == "b"


def test_a_lean_call_prefers_any_kernel_to_the_reference():
    op = new_op("a")
    assert op.lean(x, weight, otherwise=lambda x, weight, bias, gain: gain) == 2.0
    store_times(op, torch=1, a=50)
    torch.testing.assert_close(op.lean(x, weight, otherwise=None), op(x, weight))
    assert op.calls == ["a"]


def test_a_warm_lean_call_chooses_nothing_and_still_survives_a_kernel_that_raises(monkeypatch):
    op, broken = new_op(), []

    @op.register("a")
    def kernel(x, weight, bias=None, gain=2.0):
        return 1 / 0 if broken else scale(x, weight, bias, gain)

    store_times(op, torch=1, a=50)
    expected = op.lean(x, weight, otherwise=None)
    with monkeypatch.context() as patch:
        patch.setattr("popcorn.call.router.bind", None)
        torch.testing.assert_close(op.lean(x, weight, otherwise=None), expected)
    broken.append(True)
    with pytest.warns(popcorn.FallbackWarning):
        assert op.lean(x, weight, otherwise=lambda *_: "another way") == "another way"
    with pytest.raises(popcorn.ArgumentError, match="weight"):
        op.lean(x, otherwise=None)


@pytest.fixture
def frozen(tmp_path):
    op = new_op("a", "b")
    store_times(op, rows=8, torch=10, a=1, b=2)
    store_times(op, rows=4096, torch=10, a=2, b=1)
    op(*inputs(8)), op(*inputs(4096))
    popcorn.freeze(tmp_path / "choices.jsonl")
    op.calls.clear()
    return op, tmp_path / "choices.jsonl"


def test_a_frozen_choice_still_holds_for_a_call_that_has_become_lean(frozen):
    op, path = frozen
    popcorn.load_frozen(path)
    op.lean(*inputs(8), otherwise=None), op.lean(*inputs(4096), otherwise=None)
    assert op.calls == ["a", "b"]


@pytest.mark.parametrize("how", ["call", "variable"])
def test_frozen_choices_hold_with_no_evidence_or_with_other_evidence(frozen, how, tmp_path, monkeypatch):
    op, path = frozen
    monkeypatch.setenv("POPCORN_CACHE_DIR", str(tmp_path / "another rank"))
    popcorn.load_frozen(path) if how == "call" else monkeypatch.setenv("POPCORN_FROZEN", str(path))
    store_times(op, rows=8, torch=1, a=9, b=2)
    store_times(op, hidden=128, torch=9, a=1)
    for rows in (8, 11, 3000):
        op(*inputs(rows))
    with pytest.warns(popcorn.UnvalidatedWarning, match="has no choice for"):
        op(*inputs(8, 128))
    op(x, weight, backend="b")
    assert op.calls == ["a", "a", "b", "b"] and "frozen in" in repr(op.explain(x, weight))
    popcorn.load_frozen(None)
    assert op.explain(x, weight).backend == "torch"


def test_a_frozen_choice_never_falls_back(frozen):
    op, path = frozen
    popcorn.load_frozen(path)
    store(op, record(op, "a", status="fail"))
    with pytest.raises(popcorn.DispatchError, match=r"frozen in .* fail at the nearest case"):
        op(x, weight)
    op.register("b")(scale)
    with pytest.raises(popcorn.DispatchError, match="changed after"):
        op(*inputs(4096))


def test_a_frozen_choice_is_not_carried_to_a_length_under_a_caution(frozen):
    op, path = frozen
    op.definition.named("a").limits = (Caution("is wrong past 8 rows", lambda case: case.dims["..."] <= 8),)
    popcorn.load_frozen(path)
    op(*inputs(8)), op(*inputs(11))
    assert op.calls == ["a", "b"]


def test_a_bad_file_of_choices_is_refused_and_the_last_one_stands(frozen):
    op, path = frozen
    popcorn.load_frozen(path)
    header, first, _ = path.read_text().splitlines()
    spoiled = {
        "lacks the first line": first,
        "upgrade": json.dumps({"popcorn_frozen": 2}),
        "line 2: not JSON": f"{header}\n{first[:40]}",
        'line 2: expected "backend"': f"{header}\n{first.replace('backend', 'kernel')}",
    }
    for message, text in spoiled.items():
        path.write_text(text)
        with pytest.raises(popcorn.FileFormatError, match=message):
            popcorn.load_frozen(path)
    assert "frozen in" in repr(op.explain(x, weight))


def test_freezing_before_any_call_is_an_error(tmp_path):
    with pytest.raises(popcorn.DispatchError, match="nothing to freeze"):
        popcorn.freeze(tmp_path / "choices.jsonl")


def test_format_1_of_frozen_choices_opens():
    op = new_op("a", "b")
    popcorn.load_frozen(Path(__file__).parent / "fixtures" / "format-1" / "frozen.jsonl")
    from popcorn.call.settings import settings

    found = [(choice.item.op, choice.item.case.dims["..."], choice.backend) for choice in settings.frozen.choices]
    assert found == [(op.name, 4096, "b"), (op.name, 8, "a")]
