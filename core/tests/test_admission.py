"""What stands after an edit, how far a failure reaches, and what may run when results must repeat."""

import itertools
from dataclasses import replace

import pytest
import torch
from toy import CPU, inputs, new_op, record, scale, store, store_times

import popcorn
from popcorn.declare.kinds import read_kind
from popcorn.declare.plan import plan, usual_case
from popcorn.declare.split import Split
from popcorn.evidence.store import local_store

pytestmark = pytest.mark.filterwarnings("ignore::popcorn.UnvalidatedWarning")


def choice(op, rows=8, hidden=64, grad=False, dtype="float32"):
    case = usual_case(op.spec, {"...": rows, "hidden": hidden}, dtype, grad)
    return op._router.chooser.explain(case, CPU, None).backend


def of_version(version, made):
    return replace(made, fingerprints=made.fingerprints._replace(impl=version))


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def test_a_pass_expires_but_its_timing_orders_the_next_one():
    op = new_op("a", "b")
    store_times(op, torch=10, b=2)
    store(op, of_version("old", record(op, "a", us=1)))
    assert choice(op) == "b"
    store(op, record(op, "a"))
    assert choice(op) == "a" and "a hint" in str(op.explain(*inputs()))
    store(op, record(op, "a", us=5))
    assert choice(op) == "b"


@pytest.mark.parametrize("breach", [False, True])
def test_a_failure_outlives_an_edit_until_its_own_case_passes(breach):
    op = new_op("a")
    store(op, of_version("old", record(op, "a", 4096, status="fail", breach=breach)))
    store_times(op, rows=256, torch=10, a=1)
    store(op, record(op, "a", 4096, thorough=False))
    assert choice(op, 4096) == "torch" and "fill --stale" in str(op.explain(*inputs(4096)))
    store(op, record(op, "a", 4096))
    assert choice(op, 4096) == "a"


@pytest.mark.parametrize(("history", "chosen"), [(("fail", "pass"), "a"), (("pass", "fail"), "torch")])
def test_of_two_earlier_versions_the_later_one_decides_whether_a_failure_stands(history, chosen):
    op = new_op("a")
    store(op, *(of_version(status, record(op, "a", 4096, status=status)) for status in history))
    store_times(op, rows=256, torch=10, a=1)
    assert choice(op, 4096) == chosen


def test_going_back_to_code_that_failed_brings_its_failure_back():
    op = new_op("a")
    store(op, record(op, "a", 4096, status="fail"), of_version("fixed", record(op, "a", 4096)))
    store_times(op, rows=256, torch=10, a=1)
    assert choice(op, 4096) == "torch"


def test_a_limit_that_refuses_a_failed_case_retires_the_failure():
    op = new_op()
    op.register("a", limits=[popcorn.Limit("needs few rows", lambda case: case.dims["..."] < 99)])(scale)
    store(op, of_version("old", record(op, "a", 4096, status="fail", breach=True)))
    store_times(op, torch=10, a=1)
    assert choice(op) == "a"


MODES = list(itertools.product((False, True), ("float32", "bfloat16")))


def passing_everywhere_when_short():
    op = new_op("a")
    for grad, dtype in MODES:
        store(op, *(record(op, name, 64, us=us, grad=grad, dtype=dtype) for name, us in [("torch", 10), ("a", 1)]))
    return op


def test_a_wrong_output_blocks_its_size_in_every_mode_until_each_has_passed_there():
    op = passing_everywhere_when_short()
    store(op, record(op, "a", 1100, status="fail", grad=True, reason="the output is wrong"))
    assert {choice(op, 1100, 64, *mode) for mode in MODES} == {"torch"}
    assert {choice(op, 16, 64, *mode) for mode in MODES} == {"a"}
    store(op, record(op, "a", 1100, dtype="bfloat16"))
    assert [mode for mode in MODES if choice(op, 1100, 64, *mode) == "a"] == [(False, "bfloat16")]


@pytest.mark.parametrize(
    ("status", "reason", "blocked"),
    [("fail", "the gradient of x is wrong", MODES[2:]), ("crash", "RuntimeError", MODES[2:3])],
)
def test_a_wrong_gradient_blocks_only_training_and_a_crash_only_its_own_kind(status, reason, blocked):
    op = passing_everywhere_when_short()
    store(op, record(op, "a", 1100, status=status, grad=True, reason=reason))
    assert [mode for mode in MODES if choice(op, 1100, 64, *mode) == "torch"] == blocked


def test_a_local_failure_of_another_kind_outweighs_borrowed_passes_only_around_its_size():
    op, elsewhere = new_op("a"), {"model": "Other"}
    for rows in (8, 1100):
        store(op, record(op, "torch", rows, us=10, place=elsewhere), record(op, "a", rows, us=1, place=elsewhere))
    store(op, record(op, "a", 1100, status="fail", dtype="bfloat16"))
    assert [choice(op, rows) for rows in (8, 1000, 1100)] == ["a", "torch", "torch"]


def test_a_fault_of_size_blocks_everything_past_the_longest_pass():
    op = new_op("a")
    store_times(op, rows=1024, torch=10, a=1)
    store(op, record(op, "a", 131075, 8, status="fail", thorough=False))
    assert [choice(op, rows) for rows in (900, 1024, 1025, 4096)] == ["a", "a", "torch", "torch"]


def test_a_case_is_read_back_from_its_kind():
    @popcorn.register_kernel(options={"axes": popcorn.Choice(((0, 1), (1, 0))), "cap": popcorn.Switch(None, 3.0, 1.0)})
    def turned(x: scale.__annotations__["x"], axes: tuple = (0, 1), cap: float | None = None):
        return x

    for case in (each.case for each in plan(turned.spec, "cuda")):
        assert read_kind(turned.spec.kind(case)).case(turned.spec, case.dims) == case


def wavering(x, weight, bias, gain):
    result = scale(x, weight, bias, gain)
    return result + result.detach() * 2**-22 * torch.rand(result.shape, generator=wavering.generator).round()


def test_only_what_was_seen_to_repeat_runs_in_deterministic_mode(deterministic):
    op = new_op("steady", "unseen")
    wavering.generator = torch.Generator()
    op.register("wavering")(wavering)
    checked = {name: op.validate(*inputs(), backend=name)[0] for name in ("steady", "wavering")}
    assert [(each.status, each.repeats) for each in checked.values()] == [("pass", True), ("pass", False)]
    store_times(op, torch=10, steady=3, unseen=2, wavering=1)
    told = str(op.explain(*inputs()))
    assert "runs steady" in told and "other bits from run to run" in told and "not been seen to repeat" in told
    with pytest.warns(popcorn.UnvalidatedWarning, match="not known to be deterministic"):
        op(*inputs(), backend="wavering")
    op(*inputs(), validate=True)
    assert choice(op) == "unseen"
    assert any(entry.repeats is False for entry in local_store().entries("scale"))


def test_a_warm_call_notices_deterministic_mode_and_a_frozen_file_keeps_the_modes_apart(deterministic, tmp_path):
    op = new_op("steady", "unseen")
    store(op, record(op, "torch", us=10), record(op, "steady", us=2, repeats=True), record(op, "unseen", us=1))
    for _ in range(2):
        for mode in (False, True, False):
            torch.use_deterministic_algorithms(mode)
            op(*inputs())
        popcorn.freeze(tmp_path / "frozen.jsonl")
        popcorn.load_frozen(tmp_path / "frozen.jsonl")
    assert op.calls == ["unseen", "steady", "unseen"] * 2


@pytest.mark.parametrize(("factor", "status"), [(1, "pass"), (0, "fail")])
def test_a_thorough_check_also_judges_what_compiled_code_runs(factor, status, monkeypatch):
    def backward(step):
        x, weight, gain, (dy,) = *map(step.arguments.get, ("x", "weight", "gain")), step.upstream
        return {"x": dy * weight * gain * factor, "weight": (dy * x * gain).sum(0)}

    op = new_op("a")
    split = Split(lambda given, _: ([scale(**given)], []), lambda *_: [], lambda _: ("x", "weight"), backward)
    monkeypatch.setattr(op.definition.named("a"), "load_split", lambda: split)
    found = op.validate(*inputs(requires_grad=True), backend="a")[0]
    assert found.status == status and found.reason.startswith("in compiled code: the gradient of x") == (not factor)
