"""Checks on first use. The CPU stands in for a GPU of another architecture; the evidence and the workers are real."""

import os
import subprocess
import sys
import textwrap
import warnings
from dataclasses import replace

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import popcorn
from popcorn import KERNELS
from popcorn.call.chooser import current_criteria
from popcorn.call.first_use import first_use
from popcorn.checks import on_first_use
from popcorn.checks.tasks import memory_for
from popcorn.declare import samples
from popcorn.declare.plan import dims_for, plan, usual_case
from popcorn.declare.short_case import short_case
from popcorn.evidence.environment import Environment
from popcorn.evidence.store import local_store
from popcorn.workload.frozen import Frozen, FrozenChoice

CPU = torch.device("cpu")
# Its reference is a token loop, and its chunked form needs nothing but torch.
OP = KERNELS["gla"]
WIDTHS = {"heads": 1, "key_dim": 8, "value_dim": 8}
AS_A_GPU = """
    from popcorn.declare import short_case
    from popcorn.evidence.environment import Environment
    Environment.is_gpu, short_case.TOKENS = True, (12,)
"""


@pytest.fixture(autouse=True)
def as_a_gpu(monkeypatch):
    monkeypatch.delenv("POPCORN_CHECK_ON_FIRST_USE")
    monkeypatch.setattr(Environment, "is_gpu", True)
    monkeypatch.setattr("popcorn.declare.short_case.TOKENS", (12,))
    OP._router.chooser.index.forget()
    OP._router.forget()


@pytest.fixture
def in_this_process(monkeypatch):
    """Runs the judge here, which saves a worker's start. It lists each round's tasks."""
    rounds = []

    def check(jobs, device, deadline, store):
        rounds.append(tasks := [task for job in jobs for task in job.tasks])
        for task in tasks:
            definition, case = KERNELS[task.op].definition, task.planned.case
            with torch.enable_grad(), first_use.paused():
                given = samples.draw(definition.spec, case, device)
                record = definition.check(definition.named(task.impl), case, given, device, False)
            store(replace(record, thorough=True))
        return on_first_use.Round()

    monkeypatch.setattr(on_first_use, "check", check)
    return rounds


@pytest.fixture
def in_workers(tmp_path, monkeypatch):
    """Takes code for each worker to run as it starts."""

    def install(code):
        (tmp_path / "sitecustomize.py").write_text(textwrap.dedent(code))
        monkeypatch.syspath_prepend(tmp_path)

    return install


def case_of(tokens=256, grad=True, **widths):
    return usual_case(OP.spec, dims_for(OP.spec, tokens, WIDTHS | widths), "float32", grad)


def inputs(*args, **kwargs):
    case = case_of(*args, **kwargs)
    given = samples.draw(OP.spec, case, CPU)
    return {name: each.requires_grad_() if name in case.grad else each for name, each in given.items()}


def ran(given):
    with popcorn.trace(quiet=True) as traced:
        OP(**given)
    return next(iter(traced.choices[OP.name]))


def stored():
    return [(record.impl, record.status) for record in local_store().records(OP.name)]


def assert_the_reference_runs_with_one_message(words):
    with warnings.catch_warnings(record=True) as given:
        warnings.simplefilter("always")
        assert [ran(inputs()), ran(inputs(64))] == ["torch"] * 2
    assert len(given) == 1 and words in str(given[0].message), [str(each.message) for each in given]


def test_two_ranks_share_one_check_and_a_later_process_needs_none(capfd):
    program = textwrap.dedent(AS_A_GPU) + textwrap.dedent("""
        import torch, popcorn
        from popcorn.kernels import gla
        q = torch.randn(1, 256, 1, 8, requires_grad=True)
        state = torch.get_rng_state()
        with popcorn.trace(quiet=True) as traced:
            gla(q, q, q, -q.abs())
        print(*traced.choices["gla"], torch.equal(state, torch.get_rng_state()))
    """)
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    ranks = [subprocess.Popen([sys.executable, "-c", program], env=variables) for _ in range(2)]
    assert [rank.wait(200) for rank in ranks] == [0, 0]
    out, err = capfd.readouterr()
    assert out.splitlines() == ["popcorn True"] * 2
    assert len(err.splitlines()) == 1 and "checking 1 kernel" in err and "1 of 1 checks passed" in err
    (record,) = local_store().records(OP.name)
    assert record.thorough and OP.spec.fixed_dims(record.case.dims) == WIDTHS and record.size.tokens == 12
    assert ran(inputs()) == "popcorn" and capfd.readouterr().err == ""


@pytest.mark.filterwarnings("ignore::popcorn.UnvalidatedWarning")
def test_a_kernel_that_is_wrong_here_never_runs(in_workers):
    in_workers("""
        from popcorn.implementations.implementation import Adapted
        load = Adapted.load
        Adapted.load = lambda self: lambda *args: 1.01 * load(self)(*args)
    """)
    assert ran(inputs()) == "torch" and stored() == [("popcorn", "fail")]
    assert OP.explain(**inputs()).nominee is None


def test_a_kernel_that_crashes_takes_down_only_its_worker(in_workers, monkeypatch):
    in_workers("""
        import os
        from popcorn.checks import worker
        worker._serve = lambda *args: os._exit(3)
    """)
    assert_the_reference_runs_with_one_message("crashed in its check: the worker ended with exit code 3")
    assert stored() == [("popcorn", "crash")]


def test_a_worker_that_hangs_ends_the_checking(in_workers, monkeypatch):
    in_workers("""
        import time
        from popcorn.checks import worker
        worker._serve = lambda *args: time.sleep(100)
    """)
    monkeypatch.setattr(on_first_use, "CHECK_SECONDS", 0.1)
    assert_the_reference_runs_with_one_message("hung")


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("import os; os._exit(1)", "a worker could not start"),
        ("import os, popcorn.checks.worker as w; w._serve = lambda *args: os.kill(os.getpid(), 9)", "signal 9"),
    ],
)
def test_a_worker_that_cannot_start_or_is_killed_blames_no_kernel(code, words, in_workers):
    in_workers(code)
    assert_the_reference_runs_with_one_message(words)
    assert stored() == []


def test_a_cache_that_cannot_be_written(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("POPCORN_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert_the_reference_runs_with_one_message("set POPCORN_CACHE_DIR")


def test_no_spare_memory(monkeypatch):
    monkeypatch.setattr(on_first_use, "spare_bytes", lambda device: 2**29)
    assert_the_reference_runs_with_one_message("no spare memory")
    assert stored() == []


def test_a_process_that_holds_the_turn_is_not_waited_for_without_end(monkeypatch):
    monkeypatch.setattr(on_first_use, "MOST_SECONDS", 0.1)
    with on_first_use.turn_to_check(0.0):
        assert_the_reference_runs_with_one_message("another process")


@pytest.mark.filterwarnings("ignore::popcorn.UnvalidatedWarning")
@pytest.mark.parametrize("variable", ["POPCORN_CHECK_ON_FIRST_USE=0", "POPCORN_SKIP_REPORTS=1", "frozen"])
def test_what_turns_it_off(variable, in_this_process, monkeypatch, tmp_path):
    if variable == "frozen":
        with first_use.paused():
            OP(**inputs())
            popcorn.freeze(tmp_path / "frozen.jsonl")
        popcorn.load_frozen(tmp_path / "frozen.jsonl")
    else:
        monkeypatch.setenv(*variable.split("="))
    assert ran(inputs()) == "torch" and not in_this_process


def test_a_frozen_kernel_that_an_upgrade_changed_is_checked_and_then_runs(in_this_process, tmp_path, monkeypatch):
    choice = FrozenChoice.of(OP.definition, OP.definition.named("popcorn"), case_of(), CPU, current_criteria())
    Frozen(tmp_path / "frozen.jsonl", [choice._replace(fingerprint="earlier-code")]).write()
    popcorn.load_frozen(tmp_path / "frozen.jsonl")
    # On a CPU, plain torch needs no pass.
    monkeypatch.setattr("popcorn.workload.frozen.PlainTorch", ())
    with first_use.paused(), pytest.raises(popcorn.DispatchError, match="freeze again"):
        OP(**inputs())
    with pytest.warns(popcorn.UnvalidatedWarning, match="freeze again"):
        assert ran(inputs()) == "popcorn" and stored() == [("popcorn", "pass")]


@pytest.mark.filterwarnings("error")
def test_explain_names_the_nominee_and_other_lengths_need_no_check_but_other_widths_do(in_this_process):
    explained = OP.explain(**inputs())
    assert (explained.backend, explained.nominee) == ("torch", "popcorn") and "checks popcorn" in repr(explained)
    assert not in_this_process
    assert [ran(inputs(tokens)) for tokens in (256, 301, 1024)] == ["popcorn"] * 3 and len(in_this_process) == 1
    assert "carried over from NVIDIA" in repr(OP.explain(**inputs()))
    assert ran(inputs(key_dim=16)) == "popcorn" and in_this_process[1][0].planned.case.dims["key_dim"] == 16


def test_compiled_code_is_checked_while_it_is_traced(in_this_process):
    torch.compiler.reset()
    with popcorn.trace(quiet=True) as traced:
        torch.compile(lambda given: OP(**given), backend="eager", fullgraph=True)(inputs())
    assert list(traced.choices[OP.name]) == ["popcorn"]
    assert [bool(task.planned.case.grad) for task in in_this_process[0]] == [False, True]


@pytest.mark.filterwarnings("ignore::popcorn.UnvalidatedWarning")
def test_a_models_other_calls_are_checked_with_the_first(in_this_process):
    model = torch.nn.Identity()
    first_use.forecasts[model] = lambda model, first: [first._replace(case=case_of(key_dim=16))]
    assert [ran(inputs()), ran(inputs(key_dim=16))] == ["popcorn"] * 2
    assert list(map(len, in_this_process)) == [2]


def test_a_library_at_an_unsupported_version_is_mentioned_once(monkeypatch):
    monkeypatch.setenv("POPCORN_CHECK_ON_FIRST_USE", "0")
    monkeypatch.setattr("popcorn.implementations.backends.library_version", lambda names: "0.0.1")
    for name in ("fla", "fla:recurrent"):
        impl = OP.definition.named(name)
        monkeypatch.setattr(impl, "manifest", replace(impl.manifest, devices=("cpu",)))
    with pytest.warns() as given:
        OP(**inputs(4)), OP(**inputs(64))
    (message,) = [str(each.message) for each in given if each.category is popcorn.FallbackWarning]
    assert "fla's kernels are not used" in message and "0.0.1 is installed" in message


def elsewhere(case, status, **fields):
    made = OP.definition.record(OP.definition.named("popcorn"), case, CPU, status, "the output is wrong")
    local_store().append([replace(made, environment=made.environment._replace(arch="sm_90"), **fields)])
    OP._router.look()


def test_a_failure_elsewhere_is_tried_first(in_this_process):
    elsewhere(failed := case_of(9, key_dim=3), "fail", thorough=True)
    assert ran(inputs()) == "popcorn"
    assert [task.planned.case.dims for task in in_this_process[0]] == [failed.dims, case_of(12).dims]


@pytest.mark.filterwarnings("ignore::popcorn.UnvalidatedWarning")
@pytest.mark.parametrize(("edit", "runs"), [({"impl": "earlier"}, "popcorn"), ({}, "torch")])
def test_a_failure_here_is_tried_again_only_after_an_edit(edit, runs, in_this_process):
    made = OP.definition.record(OP.definition.named("popcorn"), failed := case_of(9, key_dim=3), CPU, "fail", "wrong")
    local_store().append([replace(made, thorough=True, breach=True, fingerprints=made.fingerprints._replace(**edit))])
    OP._router.look()
    assert ran(inputs()) == runs
    tried = [task.planned.case.dims for tasks in in_this_process for task in tasks]
    assert tried == ([failed.dims, case_of(12).dims] if edit else [])


@pytest.mark.filterwarnings("ignore::popcorn.UnvalidatedWarning")
def test_a_failure_elsewhere_that_is_too_large_to_try_keeps_the_calls_near_it(in_this_process):
    assert ran(inputs()) == "popcorn"
    elsewhere(case_of(), "pass", thorough=True)
    elsewhere(failed := case_of(2**20), "fail")
    chooser = OP._router.chooser
    assert [chooser.order(case, CPU, current_criteria())[0].name for case in (case_of(), failed)] == [
        "popcorn",
        "torch",
    ]
    assert "fail on sm_90" in repr(chooser.explain(failed, CPU, None))


@pytest.mark.filterwarnings("ignore::popcorn.UnvalidatedWarning")
def test_a_call_first_met_in_a_recomputation_is_checked_at_the_next_forward(in_this_process):
    def step():
        tensors = [inputs()[name] for name in "qkvg"]
        with popcorn.trace(quiet=True) as traced:
            out = checkpoint(OP, *tensors, use_reentrant=True)
            before = len(in_this_process)
            out.sum().backward()
        assert len(in_this_process) == before
        return dict(traced.choices[OP.name])

    assert step() == {"popcorn": 1, "torch": 1} and step() == {"popcorn": 2}


@pytest.mark.filterwarnings("ignore::popcorn.UnvalidatedWarning")
def test_a_call_first_met_in_a_graph_capture_is_checked_after_it(in_this_process, monkeypatch):
    given = inputs()
    with monkeypatch.context() as capture:
        capture.setattr("popcorn.call.first_use._is_a_bad_moment", lambda device: True)
        OP(**given), OP(**given)
    assert not in_this_process
    OP(**given)
    assert stored() == [("popcorn", "pass")]


def test_a_rare_option_on_hopper_has_a_nominee(hopper, monkeypatch):
    monkeypatch.setattr(Environment, "is_gpu", property(lambda place: place.arch == "sm_90"))
    case = usual_case(OP.spec, dims_for(OP.spec, 4096, OP.spec.sizes.models[0]), "float16", True)
    case = case._replace(dtypes=case.dtypes | {"k": "float32"})
    explained = hopper.explain(OP.name, case)
    assert (explained.backend, explained.nominee) == ("torch", "popcorn")


def test_every_ops_real_calls_have_a_short_case_of_their_kind_in_little_memory(monkeypatch):
    monkeypatch.undo()
    for op in KERNELS.values():
        spec = op.spec
        for case in {
            (spec.kind(p.case), *spec.fixed_dims(p.case.dims).values()): p.case for p in plan(spec, "cuda") if p.timed
        }.values():
            short = short_case(spec, case)
            assert (spec.kind(short), spec.shape_class(short.dims)) == (spec.kind(case), spec.shape_class(case.dims))
            assert memory_for(spec, short)[0] < 2 * 2**30, (op.name, short)
