import asyncio
import contextlib
import copy
import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from toy import inputs, new_op, record, scale, store, store_times

import popcorn
from popcorn.call import router
from popcorn.evidence.store import local_store

pytestmark = pytest.mark.filterwarnings("ignore::popcorn.UnvalidatedWarning")
x, weight = inputs()


def test_forcing_nests_and_unwinds():
    op = new_op("a", "b")
    with op["a"]:
        op(x, weight)
        with pytest.raises(KeyError), op["b"]:
            op(x, weight)
            op["a"](x, weight)
            raise KeyError
        op(x, weight)
        assert op.explain(x, weight).backend == "a"
    op(x, weight)
    assert op.calls == ["a", "b", "a", "a"]
    with pytest.raises(popcorn.DispatchError, match="no backend 'c': it has torch"):
        op(x, weight, backend="c")


def test_a_misspelt_name_gets_the_nearest_in_a_short_message():
    with pytest.raises(popcorn.DispatchError, match="did you mean quick"):
        new_op("quick")(x, weight, backend="Quik")
    for ask in (popcorn.KERNELS.__getitem__, new_op().__getitem__):
        with pytest.raises(popcorn.PopcornError) as refusal:
            ask("z" * 8_000_000)
        assert len(str(refusal.value)) < 500


def test_a_block_is_local_to_its_thread_and_task():
    op = new_op("a", "b")
    with op["a"], ThreadPoolExecutor(1) as pool:
        assert pool.submit(lambda: op.explain(x, weight).backend).result() == "torch"

    async def task(name):
        with op[name]:
            await asyncio.sleep(0)
            op(x, weight)

    async def both():
        await asyncio.gather(task("a"), task("b"))

    asyncio.run(both())
    assert op.calls == ["a", "b"]


def test_threads_share_a_bounded_decision_cache(monkeypatch):
    monkeypatch.setattr(router, "MOST_DECISIONS", 16)
    op = new_op("a")
    store_times(op, rows=256, torch=10, a=1)
    with ThreadPoolExecutor(8) as pool:
        sizes = list(pool.map(lambda rows: len(op(torch.ones(rows, 64), weight)), range(1, 400)))
    assert sizes == list(range(1, 400)) and len(op.calls) == 399
    assert len(op._router.decisions) <= 16 + 8


def test_free_numbers_share_one_decision():
    op = new_op()
    assert [op(torch.ones(1), torch.ones(1), gain=gain).item() for gain in (1.0, 2.5, 3)] == [1.0, 2.5, 3.0]
    assert len(op._router.decisions) == 1


def test_ops_pickle_and_copy():
    op = new_op("a")
    assert pickle.loads(pickle.dumps(op)) is op and copy.deepcopy([op])[0] is op
    pickle.loads(pickle.dumps(op["a"]))(x, weight)
    assert op.calls == ["a"]


def raising_op(error):
    op = new_op("next")
    op.error = None

    @op.register("first")
    def first(x, weight, bias, gain):
        if op.error:
            raise op.error
        return scale(x, weight, bias, gain)

    store_times(op, torch=10, first=1, next=2)
    op(x, weight)
    op.error = error
    return op


@pytest.mark.parametrize("rows", [8, 9], ids=["warm", "cold"])
def test_a_choice_that_raises_is_blocked_and_the_next_runs(rows):
    op, args = raising_op(ValueError("broken")), inputs(rows)
    with pytest.warns(popcorn.FallbackWarning, match="broken.*next runs instead"):
        torch.testing.assert_close(op(*args), scale(*args))
    assert op.explain(*args).backend == "next"
    with pytest.raises(ValueError, match="broken"):
        op(*args, backend="first")


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError("full"), RuntimeError("CUDA error: an illegal memory access")]
)
def test_out_of_memory_and_sticky_errors_are_not_swallowed(error):
    op = raising_op(error)
    with pytest.raises(type(error)):
        op(x, weight)
    assert op.calls == [] and op.explain(x, weight).backend == "first"


def test_torchs_advice_under_every_cuda_error_does_not_make_it_sticky():
    advice = "Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions."
    with pytest.warns(popcorn.FallbackWarning, match="invalid argument"):
        raising_op(RuntimeError(f"CUDA error: invalid argument\n{advice}"))(x, weight)
    with pytest.raises(RuntimeError, match="triggered"):
        raising_op(RuntimeError(f"CUDA error: device-side assert triggered\n{advice}"))(x, weight)


def test_subclasses_meta_tensors_and_transforms_go_to_the_reference():
    class Tagged(torch.Tensor):
        pass

    op = new_op("a")
    store_times(op, torch=10, a=1)
    op(x, torch.nn.Parameter(weight, requires_grad=False))
    op(x, weight)
    assert type(op(x.as_subclass(Tagged), weight)) is Tagged
    assert op(x.to("meta"), weight.to("meta")).shape == x.shape
    torch.testing.assert_close(torch.vmap(lambda rows: op(rows, weight))(x[None])[0], scale(x, weight))
    with torch._subclasses.FakeTensorMode():
        assert op(*inputs()).shape == x.shape
    assert op(x[:0], weight).shape == (0, 64)
    assert op.calls == ["a", "a"]


@pytest.mark.parametrize("change", ["the forced block ends", "evidence arrives"])
def test_a_checkpoint_recomputes_with_what_its_forward_ran(change):
    op, leaf = new_op(), x.clone().requires_grad_()
    # Each saves one tensor of the same shape, so torch would not notice a swap.
    op.register("a")(lambda x, weight, bias, gain: x * (weight * gain))
    op.register("b")(lambda x, weight, bias, gain: (x * weight) * gain)
    store(op, record(op, "torch", us=10, grad=True), record(op, "b", us=5, grad=True))
    with op["a"] if change == "the forced block ends" else contextlib.nullcontext():
        y = checkpoint(lambda x: op(op(x, weight), weight), leaf, use_reentrant=False)
    if change == "evidence arrives":
        store(op, record(op, "a", us=1, grad=True))
    for _ in range(2):
        (gradient,) = torch.autograd.grad(y.sum(), leaf, retain_graph=True)
        torch.testing.assert_close(gradient, (weight * 2).square().expand_as(x))


@pytest.mark.parametrize("how", ["keyword", "variable"])
def test_validate_checks_once_and_keeps_a_wrong_implementation_out(how, monkeypatch):
    op = new_op()
    op.register("wrong")(lambda x, weight, bias, gain: x * weight)
    monkeypatch.setenv("POPCORN_VALIDATE", str(int(how == "variable")))
    for gain in (2.0, 3.0):
        torch.testing.assert_close(op(x, weight, gain=gain, validate=how == "keyword"), scale(x, weight, gain=gain))
    assert [r.status for r in local_store().records("scale") if r.impl == "wrong"] == ["fail"]
    with pytest.raises(popcorn.DispatchError, match="record of failure"):
        op(x, weight, backend="wrong", validate=True)


def test_bench_measures_once_a_case_and_dispatch_follows_it():
    @popcorn.register_kernel()
    def sleepy(x: scale.__annotations__["x"]):
        time.sleep(0.002)
        return x * 2

    sleepy.register("awake")(lambda x: x + x)
    with sleepy["awake"]:
        for _ in range(2):
            sleepy(x, bench=True)
    assert sorted((r.impl, r.timing is not None) for r in local_store().records("sleepy")) == [
        ("awake", True),
        ("torch", True),
    ]
    assert sleepy.explain(x).backend == "awake"


def test_measuring_works_inside_a_models_modes_and_disturbs_nothing():
    op, leaf = new_op("a"), x.clone().requires_grad_()
    state = torch.get_rng_state()
    checkpoint(lambda x: op(x, weight, backend="a", validate=True).sin(), leaf, use_reentrant=False).sum().backward()
    with torch.inference_mode(), torch.autocast("cpu"):
        op(x.clone(), weight, backend="a", bench=True)
    assert {r.status for r in local_store().records("scale")} == {"pass"}
    torch.testing.assert_close(leaf.grad, scale(x, weight).cos() * weight * 2)
    assert torch.equal(state, torch.get_rng_state())


def test_a_warm_call_notices_records_from_another_process(monkeypatch):
    monkeypatch.setattr(router, "SECONDS_BETWEEN_LOOKS", -1)
    op = new_op("a")
    op(x, weight)
    local_store().append([record(op, "torch", us=10), record(op, "a", us=1)])
    op(x, weight)
    assert op.calls == ["a"]


def test_replacing_an_implementation_drops_its_evidence():
    op = new_op("a")
    store(op, record(op, "torch", us=10), record(op, "a", us=1))
    op.register("a")(lambda x, weight, bias, gain: x)
    assert op.explain(x, weight).backend == "torch"


def test_nothing_to_check_is_an_error():
    op = new_op()
    op.register("forward_only", backward=False)(scale)
    with pytest.raises(popcorn.DispatchError, match="has no backward"):
        op.validate(*inputs(requires_grad=True), backend="forward_only")
    with pytest.raises(popcorn.DispatchError, match="inputs are empty"):
        op.validate(x[:0], weight)
