"""What `fill` plans to measure: its order, and its shards."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
from jaxtyping import Float
from torch import Tensor

import popcorn
from popcorn.bench import agenda
from popcorn.bench.cli import main
from popcorn.bench.cluster.shards import Shard
from popcorn.declare.manifest import FORWARD_ONLY, Limit, Manifest
from popcorn.evidence.environment import environment_of
from popcorn.evidence.record import Timing
from popcorn.evidence.store import local_store

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
MANIFEST = Manifest("library", ("library",), "", ("cuda",), "")


def twice(x: Float[Tensor, "... hidden"]):
    return x * 2


@pytest.fixture
def ops(monkeypatch):
    """Planned for a GPU, though any records are this CPU's."""
    monkeypatch.setattr(agenda, "environment_of", lambda device: environment_of(CPU))
    monkeypatch.setattr("popcorn.implementations.backends.manifests", dict)
    made = [popcorn.register_kernel(name)(twice) for name in ("first", "second", "third")]
    for op in made:
        for name in ("plain", "slow", "picky", "forward"):
            op.register(name)(twice)
        named = op.definition.named
        named("slow").manifest = replace(MANIFEST, slow_to_compile=True)
        named("picky").limits = (Limit("needs hidden % 1024 == 0", lambda case: case.dims["hidden"] % 1024 == 0),)
        named("forward").limits = (FORWARD_ONLY,)
    return made


def tasks(ops, backends=(), limit=None, shard=None, untuned=False):
    jobs = agenda.jobs(ops, backends, GPU, limit, [local_store()], shard=shard, untuned=untuned)
    return [task for job in jobs for task in job.tasks]


def case_of(task):
    return task.op, repr(task.planned.case)


def settle(done, library=""):
    subjects = [popcorn.KERNELS[task.op].definition for task in done]
    made = [s.record(s.named(t.impl), t.planned.case, CPU, "pass", "") for s, t in zip(subjects, done, strict=True)]
    local_store().append(replace(record, library=library, thorough=True, timing=Timing(1.0, 0.0)) for record in made)


def test_every_op_and_backend_gets_its_first_bf16_checks_before_any_gets_more(ops):
    impls = ("torch", "plain", "slow", "picky", "forward")
    wanted = {(op.name, impl, grad) for op in ops for impl in impls for grad in (False, True)}
    wanted -= {(op.name, "forward", True) for op in ops}
    opening = tasks(ops)[: len(wanted)]
    assert {(task.op, task.impl, bool(task.planned.case.grad)) for task in opening} == wanted
    assert all(task.planned.case.dtypes == {"x": "bfloat16"} for task in opening)
    assert all(task.planned.thorough == (task.impl != "torch") for task in opening)


def test_the_reference_meets_the_hazards_only_when_it_is_named(ops):
    assert not any(task.planned.thorough for task in tasks(ops) if task.impl == "torch")
    assert any(task.planned.thorough for task in tasks(ops, ["torch"]))


def test_an_untuned_record_settles_only_an_untuned_run(ops):
    ops[0].definition.named("slow").manifest = replace(MANIFEST, autotuned="library")
    quick = tasks(ops[:1], untuned=True)
    assert {(task.impl, task.untuned) for task in quick if task.untuned} == {("slow", "library")}
    settle([task for task in quick if task.untuned], library="+untuned")
    settle([task for task in quick if not task.untuned])
    assert tasks(ops[:1], untuned=True) == []
    assert {(task.impl, task.untuned) for task in tasks(ops[:1])} == {("slow", None)}


@pytest.mark.parametrize("done", [5, 20, 100])
def test_a_run_that_was_cut_short_goes_on_in_the_same_order(ops, done):
    order = tasks(ops)
    settle(order[:done])
    assert tasks(ops) == order[done:]


def test_a_backend_that_is_on_request_is_measured_only_when_named(ops):
    ops[0].definition.named("slow").manifest = replace(MANIFEST, on_request="library")
    assert {task.impl for task in tasks(ops[:1])} == {"torch", "plain", "picky", "forward"}
    assert {task.impl for task in tasks(ops[:1], ["slow"])} == {"torch", "slow"}


@pytest.mark.parametrize(("total", "limit"), [(1, None), (2, 2), (3, None), (7, None), (5, 1)])
def test_shards_are_disjoint_even_and_complete_and_keep_a_case_together(ops, total, limit):
    whole = tasks(ops, limit=limit)
    shards = [tasks(ops, limit=limit, shard=Shard(number + 1, total)) for number in range(total)]
    assert Counter(repr(task) for shard in shards for task in shard) == Counter(map(repr, whole))
    cases = [{case_of(task): task.planned for task in shard}.values() for shard in shards]
    assert sum(map(len, cases)) == len({case_of(task) for task in whole})
    for sort in [None, *{(task.planned.tier, task.planned.timed) for task in whole}]:
        sizes = [sum(sort in (None, (planned.tier, planned.timed)) for planned in shard) for shard in cases]
        assert max(sizes) - min(sizes) <= 1
    for shard in shards:
        timed = [task for task in shard if task.planned.timed]
        assert {case_of(task) for task in timed} == {case_of(task) for task in timed if task.impl == "torch"}


def test_a_shard_is_the_same_whatever_a_machine_has_recorded_or_installed(ops):
    shard = Shard(2, 3)
    mine = tasks(ops, ["plain", "slow"], shard=shard)
    assert sorted(map(repr, tasks(ops[::-1], ["slow", "plain"], shard=shard))) == sorted(map(repr, mine))
    settle(done := tasks(ops)[::7])
    assert tasks(ops, ["plain", "slow"], shard=shard) == [task for task in mine if task not in done]

    before = tasks(ops, shard=shard)
    for op in ops:
        op.register("plain", devices=["cpu"])(twice)
    assert tasks(ops, shard=shard) == [task for task in before if task.impl != "plain"]


@pytest.mark.parametrize("text", ["0/4", "5/4", "1/0", "-1/4", "1", "a/b", "1/2/3", "1/1001"])
def test_a_wrong_shard_is_a_usage_error(text, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["fill", f"--shard={text}"])
    assert "expected I/N like 1/4" in capsys.readouterr().err
