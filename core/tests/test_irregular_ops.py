"""Ops whose shapes follow an option, whose results may be None, or whose reference cannot be traced."""

import json

import pytest
import torch
from jaxtyping import Float, Int
from torch import Tensor

import popcorn
from popcorn import ArgumentError, Boundaries, Choice, DeclarationError, Rule, Sizes, Use
from popcorn.declare.plan import plan, usual_case
from popcorn.declare.samples import draw, resize
from popcorn.measure.judge import judge
from popcorn.measure.memo import Memo
from popcorn.workload.items import read_workload

pytestmark = pytest.mark.filterwarnings("ignore::popcorn.UnvalidatedWarning")
CPU = torch.device("cpu")


def verdict_on(op, function, dims, **changes):
    case = usual_case(op.spec, dims, "float32", True, changes)
    return judge(op.spec, function, case, draw(op.spec, case, CPU), CPU, thorough=False)


@pytest.fixture
def pool():
    @popcorn.register_kernel(
        sized_by=("size",),
        options={"size": Choice((2, 3))},
        rules=[Rule("size", "a divisor of width", lambda dims: dims["width"] % dims["size"] == 0)],
        sizes=Sizes(
            fit=lambda dims: {"width": dims["width"] // dims["size"] * dims["size"]},
            uses=[Use({"size": 3, "also": True}, float32=("x",), tokens=(4,), grad=False)],
        ),
    )
    def pool(
        x: Float[Tensor, "rows width"], size: int = 2, also: bool = False
    ) -> tuple[Float[Tensor, "rows width"] | None, Float[Tensor, "rows width//size"]]:
        return x * 2 if also else None, x.unflatten(1, (-1, size)).sum(-1)

    return pool


@pytest.fixture
def totals():
    @popcorn.register_kernel(
        inputs={"edges": Boundaries("tokens")},
        lengths=("tokens", "count"),
        empty_results=lambda given: (None, given["x"].new_empty(given["edges"].shape[0] - 1)),
    )
    def totals(x: Float[Tensor, "tokens"], edges: Int[Tensor, "count"]) -> tuple[None, Float[Tensor, "count-1"]]:
        return None, torch.stack([part.square().sum() for part in x.split(edges.diff().tolist())])

    return totals


def test_an_option_that_sizes_an_op_is_checked_and_planned_like_a_dim(pool, tmp_path):
    with pytest.raises(ArgumentError, match=r"'size': expected a divisor of width, got 3 \(rows=2, width=4, size=3\)"):
        pool(torch.ones(2, 4), 3)
    cases = [item.case for item in plan(pool.spec, "cuda")]
    assert {(case.dims["size"], case.dims["width"] % case.options["size"]) for case in cases} == {(2, 0), (3, 0)}
    line = {"op": "pool", "dims": {"rows": 2, "width": 6}, "dtype": "bf16", "options": {"size": 3}}
    (tmp_path / "work").write_text(json.dumps(line))
    assert read_workload(tmp_path / "work")[0].case.dims == {"rows": 2, "width": 6, "size": 3}


def test_a_free_number_cannot_size_an_op():
    def scaled(x: Float[Tensor, "n"], by: float = 1.0) -> Float[Tensor, "n"]: ...

    with pytest.raises(DeclarationError, match="'by' is in sized_by"):
        popcorn.register_kernel(sized_by=("by",))(scaled)


def test_a_use_is_checked_and_timed_early(pool):
    used = [item for item in plan(pool.spec, "cuda") if item.tier == 1 and item.case.options["also"]]
    assert [(item.thorough, item.timed, item.case.dtypes, item.case.grad) for item in used] == [
        (True, False, {"x": "float32"}, ()),
        (False, True, {"x": "float32"}, ()),
    ]


def test_none_must_stand_where_the_reference_has_it(pool):
    dims = {"rows": 3, "width": 4}
    assert verdict_on(pool, pool.reference, dims).status == "pass"
    verdict = verdict_on(pool, lambda *args: pool.reference(*args)[::-1], dims)
    assert verdict.breach and "None at positions [1], not [0]" in verdict.reason


def test_a_list_is_the_same_option_as_its_tuple():
    @popcorn.register_kernel(options={"order": Choice(((1, 0),))})
    def picked(x: Float[Tensor, "n"], order: list[int]) -> Float[Tensor, "2"]:
        return x[list(order)]

    assert picked(torch.arange(3.0), [1, 0]).tolist() == [1, 0] and len(picked._router.decisions) == 1
    assert picked.explain(torch.ones(3), [1, 0]).case.options == {"order": (1, 0)}


def test_boundaries_stay_valid_when_resized_varied_or_made_hard(totals):
    arguments = draw(totals.spec, usual_case(totals.spec, {"tokens": 50, "count": 5}, "float32", False), CPU)
    edges, domain = arguments["edges"], Boundaries("tokens")
    [with_empty] = domain.hard_values(edges, {}).values()
    fewer = resize(totals.spec, arguments, {"tokens": 7, "count": 3})["edges"]
    for each, total in [(edges, 50), (domain.varied(edges), 50), (with_empty, 50), (fewer, 7)]:
        assert each[0] == 0 and each[-1] == total and each.diff().min() >= 0
    assert edges.diff().min() > 0 == with_empty.diff().min() and not torch.equal(edges, domain.varied(edges))


@pytest.mark.torch_from("2.11")
def test_a_reference_that_reads_values_compiles_once_as_a_custom_op(totals):
    compiled = torch.compile(lambda x, edges: totals(x, edges), fullgraph=True, dynamic=True, backend="aot_eager")
    for recompiles, edges in [(True, [0, 2, 7]), (False, [0, 1, 1, 4, 9])]:
        x = torch.arange(float(edges[-1]), requires_grad=True)
        with torch._dynamo.config.patch(error_on_recompile=not recompiles):
            nothing, sums = compiled(x, torch.tensor(edges))
        assert nothing is None and torch.equal(sums, totals.reference(x, torch.tensor(edges))[1])
        assert torch.equal(torch.autograd.grad(sums.sum(), x)[0], 2 * x)


@pytest.mark.parametrize(("leak", "status"), [(1e-7, "pass"), (1e-4, "fail")])
def test_a_gradient_that_cancels_to_zero_may_keep_only_an_accumulators_rounding(leak, status):
    @popcorn.register_kernel()
    def one_key(score: Float[Tensor, "n 1"], value: Float[Tensor, "n 1"]) -> Float[Tensor, "n 1"]:
        return score.softmax(-1) * value

    assert verdict_on(one_key, lambda score, value: value + leak * (score - score.detach()), {"n": 9}).status == status


def test_one_pass_covers_both_widths_of_boundaries_and_a_defaulted_number_because_the_judge_tries_them():
    @popcorn.register_kernel(inputs={"edges": Boundaries("n")}, options={"by": popcorn.Defaulted(None, 2.0, 3.0)})
    def spread(x: Float[Tensor, "n"], edges: Int[Tensor, "count"], by: float | None = None) -> Float[Tensor, "n"]:
        return x * (by or 0.5) + edges[1]

    case = usual_case(spread.spec, {"n": 9, "count": 3}, "float32", False)
    other = case._replace(dtypes=case.dtypes | {"edges": "int32"}, options={"by": 2.0})
    assert spread.spec.kind(case) == spread.spec.kind(other)
    for finding, wrong in {
        "by=3.0": lambda x, edges, by: spread.reference(x, edges),
        "edges in torch.int32": lambda x, edges, by: spread.reference(x, edges * (edges.itemsize // 8), by),
    }.items():
        assert finding in judge(spread.spec, wrong, case, draw(spread.spec, case, CPU), CPU, thorough=True).reason


@pytest.mark.parametrize(
    ("looks_at", "breach"), [(lambda dy: dy.stride(0) == 0, True), (lambda dy: dy.std() == 0, False)]
)
def test_a_wrong_gradient_of_a_sum_is_a_breach_only_if_its_layout_is_the_cause(looks_at, breach):
    @popcorn.register_kernel()
    def doubled(x: Float[Tensor, "n"]) -> Float[Tensor, "n"]:
        return x * 2

    def wrong(x):
        y = x * 2
        y.register_hook(lambda dy: dy * (1 + looks_at(dy))) if y.requires_grad else None
        return y

    case = usual_case(doubled.spec, {"n": 9}, "float32", True)
    verdict = judge(doubled.spec, wrong, case, draw(doubled.spec, case, CPU), CPU, thorough=True)
    assert "the incoming gradient of a sum" in verdict.reason and verdict.breach == breach


def test_a_memo_spares_the_reference_and_changes_no_verdict():
    runs = []

    def doubled(x: Float[Tensor, "... hidden"]):
        runs.append(x.dtype)
        return x * 2

    spec = popcorn.register_kernel()(doubled).spec
    case, memo, cpu = usual_case(spec, {"...": 5, "hidden": 8}, "float32", True), Memo(), torch.device("cpu")

    def status(function, seed=0):
        runs.clear()
        return judge(spec, function, case, draw(spec, case, cpu, seed), cpu, True, memo).status

    assert status(lambda x: x + x) == "pass" and torch.float64 in runs
    assert status(lambda x: x + x) == "pass" and torch.float64 not in runs
    assert status(lambda x: x * 2.01) == "fail"
    assert status(lambda x: x + x, seed=1) == "pass" and torch.float64 in runs
