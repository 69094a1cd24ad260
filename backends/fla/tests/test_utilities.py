"""FLA's running sums, gates and shifts before the judge."""

import pytest
import torch
from judging import assert_passes, small_case

TOKENS = {"batch": 2, "seq": 19, "heads": 2}
WIDTHS = dict.fromkeys(("width", "key_dim", "head_dim", "hidden"), 5)
CALLS = [
    ("chunk_global_cumsum", {"first": 19, "second": 2}, {"reverse": True, "scale": 1.44}),
    ("chunk_global_cumsum", {"first": 2, "second": 19}, {"head_first": True}),
    ("chunk_local_cumsum", {"first": 19, "second": 2}, {"chunk_size": 16, "scale": 1.44}),
    ("chunk_local_cumsum", {"first": 2, "second": 19}, {"chunk_size": 16, "reverse": True, "head_first": True}),
    ("kda_gate", {}, {"dt_bias": True}),
    ("kda_gate", {}, {"lower_bound": -5}),
    ("kda_gate_cumsum", {}, {"chunk_size": 16}),
    ("kda_gate_cumsum", {}, {"scale": 1.44, "dt_bias": True, "lower_bound": -5.0}),
    *(("logsumexp", {"rows": 3}, {"grad": grad, "scale": 1.44}) for grad in (False, True)),
    ("mean_pooling", {}, {"chunk_size": 16}),
    *(
        ("solve_tril", {"batch": 1, "seq": size + 3, "block_size": size}, {"grad": grad})
        for size in (16, 32, 64)
        for grad in (False, True)
    ),
    ("rwkv7_addcmul", {"seq": 3}, {"xg": True}),
    ("rwkv7_addcmul", {"seq": 1}, {}),
    ("rwkv7_gate_output", {"seq": 3}, {}),
    ("rwkv7_k_update", {"seq": 3}, {}),
    ("token_shift", {}, {}),
]


@pytest.mark.parametrize(("name", "dims", "changes"), CALLS, ids=[call[0] for call in CALLS])
def test_it_matches_the_reference(name, dims, changes, triton_device):
    # One of FLA's backward passes would otherwise build C++.
    with torch.compiler.set_stance("force_eager"):
        assert_passes(name, "fla", small_case(name, TOKENS | WIDTHS | dims, **changes), triton_device)


@pytest.mark.parametrize("name", ["rwkv7_k_update", "logsumexp", "solve_tril"])
def test_a_prepared_adapter_survives_every_hazard(name, triton_device):
    case = small_case(name, {"batch": 1, "seq": 5, "rows": 2, "heads": 1, "hidden": 5, "block_size": 16})
    assert_passes(name, "fla", case, triton_device, thorough=True)
