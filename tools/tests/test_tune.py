import json
import time

import pytest
import torch

import popcorn
from popcorn.bench.cli import main
from popcorn.evidence.store import local_store
from popcorn.kernels import softmax, swiglu

pytestmark = pytest.mark.filterwarnings("ignore::popcorn.UnvalidatedWarning")


def twice(x: softmax.reference.__annotations__["x"]):
    return x * 2


def measured(op):
    return sorted((r.impl, r.case.dims["..."], r.status, bool(r.timing)) for r in local_store().records(op))


def test_fill_measures_exactly_a_workloads_cases_once(tmp_path, capsys):
    lines = [{"op": "softmax", "dims": {"rows": rows, "hidden": 24}, "dtype": "BF16"} for rows in (3, 5, 3)]
    (tmp_path / "work").write_text("\r\n\r\n".join(map(json.dumps, lines)), "utf-8-sig")
    command = ["fill", "--workload", str(tmp_path / "work"), "--backend", "torch", "--device", "cpu", "--workers", "1"]
    assert main(command) == main(command) == 0
    assert measured("softmax") == [("torch", 3, "pass", True), ("torch", 5, "pass", True)]
    assert local_store().ops() == ["softmax"] and "Nothing to measure" in capsys.readouterr().out
    assert main([*command, "rope"]) == 2 and "has no case of rope" in capsys.readouterr().err
    (tmp_path / "work").write_text(json.dumps(lines[0]) + "\n{")
    assert main(command) == 2 and "work, line 2: not JSON" in capsys.readouterr().err


def test_tune_measures_what_a_function_calls_with_the_users_own_code_too():
    swiglu.register("wrong")(lambda a, b: a * b)

    @popcorn.register_kernel()
    def slow(x: softmax.reference.__annotations__["x"]):
        time.sleep(0.01)
        return x * 2

    slow.register("quick")(lambda x: x + x)
    x, calls = torch.randn(2, 3, 24), []
    tuning = popcorn.tune(lambda: calls.append(slow(swiglu(x, x))))
    assert len(calls) == 1 and [choice.op for choice in tuning.choices] == ["swiglu", "slow"]
    expected = [(name, 6, "pass", True) for name in sorted(swiglu.available_backends("cpu")) if name != "wrong"]
    assert measured("swiglu") == [*expected, ("wrong", 6, "fail", False)]
    assert tuning.choices[1].backend == slow.explain(x).backend == "quick"
    assert popcorn.tune(lambda: slow(swiglu(x, x))).records == ()


def test_tune_does_not_measure_the_compiled_reference_for_a_lean_call():
    op = popcorn.register_kernel("lean")(twice)
    for name in ("kernel", "compiler"):
        op.register(name)(twice)
    op.definition.implementations = {name: op.definition.named(name) for name in ("torch", "kernel", "compiler")}
    op.definition.named("compiler").compiles_reference = True
    popcorn.tune(lambda: (op.lean(torch.ones(3, 8), otherwise=twice), op(torch.ones(50, 8))))
    assert [rows for impl, rows, *_ in measured("lean") if impl == "compiler"] == [50]
    assert [rows for impl, rows, *_ in measured("lean") if impl == "kernel"] == [3, 50]


def test_tune_measures_one_length_for_each_doubling():
    op = popcorn.register_kernel("ragged")(twice)
    op.register("quick")(twice)
    op.definition.implementations = {name: op.definition.named(name) for name in ("torch", "quick")}
    inputs = [*(torch.ones(rows, 8) for rows in range(130, 700, 7)), torch.ones(140, 16)]
    tuning = popcorn.tune(lambda: [op(x) for x in inputs])
    assert [rows for impl, rows, *_ in measured("ragged") if impl == "quick"] == [140, 256, 508, 697]
    assert len(tuning.choices) == 4
    assert not any(each.objection for x in inputs for each in op.explain(x).candidates)


def test_tune_needs_a_function_that_calls_an_op():
    with pytest.raises(popcorn.DispatchError, match="called no op"):
        popcorn.tune(lambda: None)
    with pytest.raises(popcorn.ArgumentError, match="expected a function"):
        popcorn.tune(torch.ones(1))


@pytest.mark.parametrize("value", [0, -1, True, float("nan"), "2"])
def test_a_budget_and_workers_must_be_positive_numbers(value):
    wrong = [("budget", value), ("workers", value), ("workers", 0.5), ("workers", 2.5), ("workers", float("inf"))]
    for name, given in wrong:
        with pytest.raises(popcorn.ArgumentError, match=f"'{name}': expected a positive"):
            popcorn.tune(pytest.fail, **{name: given})


def test_a_spent_budget_says_what_is_left():
    op, x = popcorn.register_kernel("mine")(twice), torch.ones(3, 8)
    op.register("quick")(twice)
    op.definition.implementations = {name: op.definition.named(name) for name in ("torch", "quick")}
    tuning = popcorn.tune(lambda: (op(x), softmax(x)), budget=1e-9)
    everything = {
        ("mine", "torch"),
        ("mine", "quick"),
        *(("softmax", name) for name in softmax.available_backends("cpu")),
    }
    assert tuning.records == () and {(each.op, each.impl) for each in tuning.left} == everything
    assert f"budget ran out with {len(everything)} left" in repr(tuning) and "mine[quick] (1)" in repr(tuning)
    tuning = popcorn.tune(lambda: op(x), budget=600.0, workers=1.0)
    assert tuning.left == () and len(tuning.records) == 2 and "budget" not in repr(tuning)
