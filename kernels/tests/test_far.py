"""Faults that show only at the lengths, positions and indices of real models."""

import pytest
import torch
from jaxtyping import Float, Int
from torch import Tensor

import popcorn
from popcorn import KERNELS
from popcorn.declare.manifest import FORWARD_ONLY, Limit
from popcorn.declare.plan import check_cases, far_cases, usual_case
from popcorn.declare.samples import draw

# Leaves out the cases with hazards, which take minutes and cannot see these faults.
ONLY_FAR = Limit("is under test", lambda case: case.dims["seq"] > 4096)
LOOPS_OR_QUADRATIC = ("attention", "linear_attention")
SHORTER = {"grpo_offpolicy": 65534, "titans_linear": 1024}


def statuses(op, function, *limits):
    op.register("suspect", limits=[ONLY_FAR, *limits])(function)
    return [record.status for record in op.validate(backend="suspect", device="cpu")]


@pytest.mark.parametrize(
    ("period", "limits", "expected"),
    [(1024, [], ["fail", "fail"]), (2**17, [FORWARD_ONLY], ["fail"]), (2**18, [FORWARD_ONLY], ["pass"])],
)
def test_a_rope_whose_positions_wrap_is_caught(period, limits, expected):
    rope = KERNELS["rope"]

    def wrapped(q, k, cos, sin):
        positions = torch.arange(q.shape[2]) % period
        return rope.reference(q, k, cos[:, positions], sin[:, positions])

    assert statuses(rope, wrapped, *limits) == expected


@pytest.mark.parametrize(("period", "status"), [(256, "fail"), (4096, "fail"), (2**14, "pass")])
def test_a_delta_rule_that_drops_its_state_is_caught(period, status):
    op = KERNELS["gated_delta_rule"]

    def forgetful(q, k, v, g, beta, *rest):
        pieces = zip(*(tensor.split(period, 1) for tensor in (q, k, v, g, beta)), strict=True)
        return torch.cat([op.reference(*piece, *rest) for piece in pieces], 1)

    assert statuses(op, forgetful, FORWARD_ONLY) == [status]


@pytest.mark.parametrize(("bits", "status"), [(16, "fail"), (31, "pass")])
def test_an_embedding_with_narrow_indices_is_caught(bits, status):
    op = KERNELS["embedding"]
    assert statuses(op, lambda weight, indices: op.reference(weight, indices % 2**bits)) == [status] * 2


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("name", [name for name in KERNELS if name != "mesa_net_decode"])
def test_every_op_with_positions_has_a_long_sequence_that_each_adapter_takes(name, device):
    op = KERNELS[name]
    spec, checks = op.spec, check_cases(op.spec, device)
    far = [item.case for item in checks if item.tier == 1 and not item.thorough]
    costly = spec.reference.__module__.split(".")[2] in LOOPS_OR_QUADRATIC
    least = SHORTER.get(name, {"cpu": 4096, "cuda": 8192}[device] if costly else 2**17)
    long = [case for case in far if max(case.dims.get(dim, 0) for dim in spec.lengths) > least]
    assert long and len(far) <= 3 and all(case.dims.get("batch", 1) == 1 for case in far)
    assert {bool(case.grad) for case in long} >= {bool(item.case.grad) for item in checks if item.case.grad}
    # The reference takes the thinned widths: were it to refuse them, the case would be skipped without a word.
    short = spec.fitted({dim: min(size, 20) if dim in spec.lengths else size for dim, size in long[0].dims.items()})
    op.reference(**draw(spec, long[0]._replace(dims=short), torch.device("cpu")))
    for impl in op.definition.implementations.values() if device == "cuda" else ():
        if any(not impl.limit_refusals(item.case) for item in checks):
            assert any(not impl.limit_refusals(case) for case in long), impl.name


def test_an_op_that_declares_nothing_is_stretched_along_each_axis_within_bounds():
    @popcorn.register_kernel()
    def mixing(x: Float[Tensor, "batch length heads width"]):
        return torch.einsum("bqhd,bkhd->bhqk", x, x).softmax(-1) @ x.transpose(1, 2)

    far = [item.case.dims for item in check_cases(mixing.spec, "cpu") if item.case.grad and not item.thorough]
    assert [list(dims.values()) for dims in far] == [[1, 4163, 1, 16], [1, 1, 4163, 16]]


def test_a_table_of_ones_own_gets_large_indices_unless_the_shape_is_dropped():
    def lookup(ids: Int[Tensor, "..."], table: Float[Tensor, "entries width"]):
        return table[ids]

    def most_entries(name, **declared):
        op = popcorn.register_kernel(name=name, inputs={"ids": popcorn.Labels("entries")}, **declared)(lookup)
        return max(item.case.dims["entries"] for item in check_cases(op.spec, "cpu"))

    assert most_entries("lookup") > 2**17 > most_entries("near", sizes=popcorn.Sizes(checks={"far": None}))


def test_a_far_case_keeps_the_callers_kind_and_packs_one_long_document():
    spec = KERNELS["gated_delta_rule"].spec
    dims = {"batch": 1, "seq": 40, "heads": 32, "key_dim": 128, "value_dim": 128, "states": 5, "boundaries": 6}
    given = usual_case(spec, dims, "float16", True, {"cu_seqlens": True, "initial_state": True})
    (far,) = far_cases(spec, given, "cuda")
    assert spec.kind(far) == spec.kind(given)
    assert (far.dims["seq"], far.dims["boundaries"], far.dims["states"], far.dims["heads"]) == (8259, 2, 1, 1)
