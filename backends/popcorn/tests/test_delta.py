"""The Triton gated delta rule before the judge: in the interpreter, or on the GPU if there is one."""

import pytest
import torch
from judging import assert_passes, small_case

from popcorn import KERNELS, DispatchError
from popcorn.declare.samples import draw

NAME, TRITON = "gated_delta_rule", "popcorn:triton"
OP = KERNELS[NAME]
DIMS = {"batch": 1, "seq": 70, "heads": 1, "value_heads": 2, "key_dim": 16, "value_dim": 8}
STATES = {"initial_state": True, "output_final_state": True}
pytestmark = pytest.mark.filterwarnings("ignore::popcorn.UnvalidatedWarning")


def case_with(dims, dtype="bfloat16", grad=True, **changes):
    case = small_case(NAME, DIMS | dims, dtype, grad=grad, **changes)
    return case._replace(dtypes=case.dtypes | {key: "float32" for key in ("g", "initial_state") if key in case.dtypes})


def results(function, given, upstream=1.0):
    leaves = {key: value.detach().requires_grad_() for key, value in given.items() if key in OP.spec.positional[:5]}
    out, state = function(**given | leaves)
    return out, state, *torch.autograd.grad(out.float().sum() + upstream * state.sum(), list(leaves.values()))


def assert_near(given, upstream=1.0):
    for got, expected in zip(results(OP[TRITON], given, upstream), results(OP.reference, given, upstream), strict=True):
        assert (got - expected).float().norm() < 0.02 * expected.float().norm()


def test_two_chunks_of_grouped_heads_with_the_norm_and_states(triton_device):
    assert_passes(NAME, TRITON, case_with({}, normalize_qk=True, **STATES), triton_device)


def test_the_plain_torch_chunks_take_grouped_heads_and_the_norm():
    dims = {"batch": 2, "seq": 5, "heads": 2, "value_heads": 6, "key_dim": 4, "value_dim": 3}
    assert_passes(NAME, "popcorn", case_with(dims, "float32", normalize_qk=True, **STATES), torch.device("cpu"))


def test_odd_widths_in_float16_with_values_in_two_tiles(triton_device):
    dims = {"batch": 2, "seq": 5, "value_heads": 1, "key_dim": 17, "value_dim": 67}
    assert_passes(NAME, TRITON, case_with(dims, "float16", softmax_scale=0.3), triton_device)


def test_a_narrow_head_reads_nothing_of_the_next(triton_device):
    given = draw(OP.spec, case_with({"seq": 3, "heads": 2, "value_dim": 32}), triton_device)
    out = OP[TRITON](**given | {"k": (k := given["k"].requires_grad_())})
    upstream = torch.ones_like(out)
    upstream[:, :, 1] = torch.nan
    assert torch.autograd.grad(out, k, upstream)[0][:, :, 0].isfinite().all()


def test_a_narrow_head_writes_nothing_of_the_next(triton_device):
    assert_passes(NAME, TRITON, case_with({"seq": 3, "key_dim": 136, "value_dim": 16}), triton_device)


def test_packed_sequences_of_no_token_and_of_one(triton_device):
    case = case_with({"value_heads": 1, "boundaries": 4}, cu_seqlens=True, **STATES)
    assert_near(draw(OP.spec, case, triton_device) | {"cu_seqlens": torch.tensor([0, 1, 1, 70], device=triton_device)})


@pytest.mark.parametrize("changes", [{}, STATES | {"normalize_qk": True}], ids=str)
def test_one_token_of_decoding(changes, triton_device):
    dims = {"batch": 2, "seq": 1, "heads": 2, "value_heads": 4, "value_dim": 40}
    assert_passes(NAME, TRITON, case_with(dims, grad=False, **changes), triton_device)


def test_a_gate_of_minus_infinity_forgets_and_spoils_no_later_gate(triton_device):
    given = draw(OP.spec, case_with({"seq": 9, "value_heads": 1}, **STATES), triton_device)
    given["g"][:, 3] = -torch.inf
    assert_near(given)


def test_a_gradient_of_the_final_state_that_float16_cannot_hold(triton_device):
    given = draw(OP.spec, case_with({"seq": 4, "value_heads": 1}, "float16", **STATES), triton_device)
    assert_near(given | {"beta": given["beta"].float() / 256}, upstream=2.0**17)


def test_views_of_one_projection_are_all_that_the_backward_holds(triton_device):
    given = draw(OP.spec, case_with({"seq": 4}, normalize_qk=True), triton_device)
    projection = torch.cat([given[key].flatten(2) for key in "qkv"], 2).requires_grad_()
    views = {key: part.view(given[key].shape) for key, part in zip("qkv", projection.chunk(3, 2), strict=True)}
    out = OP[TRITON](**given | views)
    held = {each.untyped_storage().data_ptr() for each in out.grad_fn.saved_tensors if each is not None}
    assert held == {each.data_ptr() for each in (projection, given["g"], given["beta"])}
    assert torch.equal(out, OP[TRITON](**given))
    with pytest.raises(DispatchError, match="second-order"):
        torch.autograd.grad(out.sum(), projection, create_graph=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "changes"), [("bfloat16", {"normalize_qk": True}), ("float16", STATES | {"cu_seqlens": True})]
)
def test_every_hazard(dtype, changes, triton_device):
    assert_passes(NAME, TRITON, case_with({"value_heads": 1}, dtype, **changes), triton_device, thorough=True)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_a_packed_step_never_waits_for_the_gpu_and_repeats_bit_for_bit():
    dims = {"seq": 3000, "heads": 4, "value_heads": 8, "key_dim": 128, "value_dim": 128}
    given = draw(OP.spec, case_with(dims, cu_seqlens=True, normalize_qk=True, **STATES), torch.device("cuda", 0))
    first = results(OP[TRITON], given)
    torch.cuda.set_sync_debug_mode("error")
    try:
        second = results(OP[TRITON], given)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(map(torch.equal, first, second))
