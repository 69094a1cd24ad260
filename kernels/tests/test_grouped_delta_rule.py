"""The gated delta rule's grouped heads and norm, and implementations that were written before it had them."""

import pytest
import torch
from judging import small_case

from popcorn import KERNELS, ArgumentError
from popcorn.declare.samples import draw
from popcorn.implementations.implementation import Registered
from popcorn.workload.items import parse_item

pytestmark = pytest.mark.filterwarnings("ignore::popcorn.UnvalidatedWarning")
NAME, CPU = "gated_delta_rule", torch.device("cpu")
OP = KERNELS[NAME]
DIMS = {"batch": 2, "seq": 5, "heads": 2, "value_heads": 6, "key_dim": 4, "value_dim": 3}
EVERYTHING = dict.fromkeys(("normalize_qk", "initial_state", "output_final_state"), True)
CASE = small_case(NAME, DIMS, "float32", **EVERYTHING)


def test_a_value_head_is_computed_from_its_groups_normalised_query_and_key():
    given = draw(OP.spec, CASE, CPU)
    # So that the norm's epsilon counts.
    given["k"] *= 1e-3
    unit = {key: given[key] / (given[key].square().sum(-1, True) + 1e-6).sqrt() for key in "qk"}
    apart = {key: value[:, :, [0, 0, 0, 1, 1, 1]] for key, value in unit.items()}
    torch.testing.assert_close(OP(**given), OP(**given | apart | {"normalize_qk": False}))


@pytest.mark.parametrize("heads", [4, 12, 0])
def test_value_heads_must_be_a_multiple(heads):
    q = torch.ones(2, 5, heads, 4)
    with pytest.raises(ArgumentError, match="'v': expected a multiple of the heads of q and k"):
        OP(**draw(OP.spec, CASE, CPU) | {"q": q, "k": q})


def released(q, k, v, g, beta, softmax_scale, initial_state, output_final_state, cu_seqlens):
    assert q.shape[2] == k.shape[2] == v.shape[2]
    return OP.reference(q, k, v, g, beta, softmax_scale, initial_state, output_final_state, cu_seqlens)


@pytest.mark.parametrize("function", [released, lambda q, k, v, *rest: released(q, k, v, *rest)])
def test_an_implementation_of_the_released_signature_takes_both(function):
    impl, given = Registered(OP.spec, "mine", function, (), ()), draw(OP.spec, CASE, CPU)
    assert impl.limit_refusals(CASE) == []
    torch.testing.assert_close(OP.spec.call(impl.load(), given), OP.reference(**given))


def test_a_workload_that_names_no_value_heads_has_one_for_each_head():
    dims = {key: size for key, size in DIMS.items() if key != "value_heads"}
    assert parse_item({"op": NAME, "dims": dims, "dtype": "bf16"}).case.dims == DIMS | {"value_heads": 2}
