import warnings
from dataclasses import replace

import pytest
import torch
from toy import CPU, inputs, new_op, record, store, store_times

import popcorn
from popcorn.declare.manifest import Caution
from popcorn.declare.plan import usual_case
from popcorn.evidence.record import Timing

pytestmark = pytest.mark.filterwarnings("ignore::popcorn.UnvalidatedWarning")


def choice(op, rows=8, hidden=64, grad=False, dtype="float32"):
    op._router.look()
    return op._router.chooser.explain(
        usual_case(op.spec, {"...": rows, "hidden": hidden}, dtype, grad), CPU, None
    ).backend


def test_a_caution_keeps_dispatch_away_but_not_a_forced_call_or_a_check():
    op, (x, weight) = new_op(), inputs(rows=9)
    caution = Caution("is wrong for some values past 8 rows", lambda case: case.dims["..."] <= 8)
    op.register("quick", limits=[caution])(lambda x, weight, bias, gain: op.calls.append(len(x)) or x * weight * gain)
    store_times(op, torch=100, quick=1)
    op(x[:8], weight), op(x, weight)
    assert op.calls == [8] and caution.reason in str(op.explain(x, weight))
    op(x, weight, backend="quick")
    assert op.calls == [8, 9] and op.validate(x, weight, backend="quick")[0].status == "pass"


def test_no_evidence_means_the_reference_and_one_warning_with_the_command():
    op = new_op("a")
    with warnings.catch_warnings(record=True) as given:
        warnings.simplefilter("always")
        op(*inputs())
        op(*inputs(99, 32))
    assert op.calls == []
    assert [(w.category, w.filename) for w in given] == [(popcorn.UnvalidatedWarning, __file__)]
    assert "popcorn fill scale" in str(given[0].message)


def test_the_fastest_at_the_nearest_size_by_log_distance_runs():
    op = new_op("a", "b")
    store_times(op, rows=10, torch=10, a=5, b=8)
    store_times(op, rows=1000, torch=1000, a=900, b=100)
    for rows in (1, 80, 130, 10_000):
        op(*inputs(rows))
    assert op.calls == ["a", "a", "b", "b"]
    assert "slower: 0.80x" in str(op.explain(*inputs(10)))


def test_a_timing_of_a_few_rows_is_not_reused_for_thousands():
    op = new_op("a")
    store_times(op, rows=8, torch=10, a=5)
    assert (choice(op, 200), choice(op, 3000)) == ("a", "torch")
    with pytest.warns(popcorn.UnvalidatedWarning, match="no evidence"):
        op(*inputs(3000))
    assert "not timed near this size" in str(op.explain(*inputs(3000)))
    store_times(op, rows=256, torch=100, a=50)
    assert choice(op, 3000) == choice(op, 100_000) == "a"


def test_memory_breaks_only_near_ties():
    op = new_op("fast", "tied", "tiny")
    times = {"torch": (200, 900), "fast": (100, 800), "tied": (102, 400), "tiny": (110, 1)}
    store(op, *(record(op, name, us=Timing(us, 0, peak_bytes=peak)) for name, (us, peak) in times.items()))
    assert choice(op) == "tied"


def test_host_time_decides_decoding_and_gpu_time_decides_training():
    op = new_op("lean", "heavy")
    for rows, grad in [(8, False), (16384, True)]:
        busy = {"torch": 400, "lean": 300, "heavy": 200} if grad else dict.fromkeys(("torch", "lean", "heavy"), 3)
        hosts = {"torch": 50, "lean": 20, "heavy": 600}
        store(op, *(record(op, name, rows, grad=grad, us=Timing(hosts[name], 0, busy[name], 0)) for name in hosts))
    assert (choice(op, 8), choice(op, 16384, grad=True)) == ("lean", "heavy")


def test_a_pass_admits_only_its_dtypes_grad_mode_and_kind_of_shape():
    op = new_op("a")
    store_times(op, rows=256, torch=10, a=1)
    assert choice(op, 500, 128) == "a"
    others = [{"dtype": "bfloat16"}, {"grad": True}, {"hidden": 65}, {"hidden": 2**17}, {"rows": 2**25 + 1}]
    assert [choice(op, **other) for other in others] == ["torch"] * 5
    assert op.explain(*inputs(), torch.ones(64)).backend == "torch"
    store(op, record(op, "a", hidden=17), record(op, "a", rows=2**26, thorough=False))
    assert (choice(op, hidden=65), choice(op, rows=2**25 + 1)) == ("a", "a")


def test_a_pass_that_tried_no_hazards_or_has_no_timing_does_not_win():
    op = new_op("plain", "untimed")
    store(op, record(op, "torch", us=10), record(op, "plain", us=1, thorough=False), record(op, "untimed"))
    assert choice(op) == "torch"


@pytest.mark.parametrize("status", ["fail", "crash", "timeout"])
def test_a_failure_blocks_the_calls_nearest_to_it(status):
    op = new_op("a")
    store_times(op, torch=10, a=1)
    store(op, record(op, "a", rows=4096, status=status), record(op, "a", rows=2000, us=1, thorough=False))
    assert [choice(op, rows) for rows in (8, 50, 2000, 4096)] == ["a", "a", "torch", "torch"]
    assert "the reason" in str(op.explain(*inputs(4096)))


def test_a_breach_blocks_every_call_and_running_out_of_memory_alone_none():
    op = new_op("a", "b")
    store_times(op, torch=10, a=1, b=2)
    store(op, record(op, "a", 9999, 17, status="fail", breach=True, grad=True), record(op, "b", 9, status="oom"))
    assert choice(op, 9) == "b"


def test_what_ran_out_of_memory_where_the_reference_fits_stays_within_its_passes():
    op = new_op("a")
    store_times(op, rows=64, torch=10, a=1)
    store(op, record(op, "a", 4096, status="oom"), record(op, "torch", 4096, us=640))
    assert [choice(op, rows) for rows in (8, 64, 512, 9999)] == ["a", "a", "torch", "torch"]
    assert "ran out of memory" in str(op.explain(*inputs(512)))
    store(op, record(op, "a", 4096, us=64))
    assert choice(op, 9999) == "a"


def test_a_wrong_result_is_not_erased_by_a_later_pass_but_a_crash_is():
    op = new_op("a", "b")
    store(op, record(op, "a", status="fail"), record(op, "b", status="crash"))
    store_times(op, torch=10, a=1, b=2)
    assert choice(op) == "b"


def test_evidence_carries_over_within_an_architecture_until_contradicted():
    op = new_op("a")
    store(op, *(record(op, name, us=us, place={"arch": "sm_80"}) for name, us in [("torch", 10), ("a", 1)]))
    assert choice(op) == "torch"
    store(
        op,
        *(record(op, name, us=us, place={"model": "Other", "torch": "2.5"}) for name, us in [("torch", 10), ("a", 1)]),
    )
    with pytest.warns(popcorn.UnvalidatedWarning, match="carried over from Other, torch 2.5"):
        op(*inputs())
    assert op.calls == ["a"] and "carried over" in str(op.explain(*inputs()))
    store(op, record(op, "a", rows=64, status="fail"))
    assert choice(op) == "torch"


@pytest.mark.parametrize("changed", [{"impl": "edited"}, {"reference": "edited"}, {"judge": 0}])
def test_stale_evidence_admits_nothing(changed):
    op = new_op("a")
    fresh = record(op, "a", us=1)
    store(op, record(op, "torch", us=10), replace(fresh, fingerprints=fresh.fingerprints._replace(**changed)))
    assert choice(op) == "torch" and "stale" in str(op.explain(*inputs()))


def test_limits_give_the_same_reason_in_explain_and_in_errors():
    op = new_op("b")
    limit = popcorn.Limit("needs an even number of rows", lambda case: case.dims["..."] % 2 == 0)
    op.register("a", limits=[limit])(op.reference)
    store_times(op, rows=256, torch=10, a=1, b=2)
    assert [choice(op, rows) for rows in (1000, 1001)] == ["a", "b"]
    assert limit.reason in str(op.explain(*inputs(7)))
    with pytest.raises(popcorn.DispatchError, match=limit.reason):
        op(*inputs(7), backend="a")
