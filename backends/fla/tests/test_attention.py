"""FLA's real attention kernels before the judge, in bfloat16 with gradients."""

import pytest
import torch
from judging import assert_passes, small_case

from popcorn import KERNELS, DispatchError
from popcorn.declare.samples import draw

pytestmark = pytest.mark.filterwarnings("ignore:Triton is not supported", "ignore:Flash Attention is not installed")
SMALL = {"batch": 1, "seq": 70, "q_heads": 2, "kv_heads": 1, "head_dim": 16}
GROUP = {"batch": 1, "q_heads": 16, "kv_heads": 1}
SCALED = {"softmax_scale": 0.4}
CALLS = [
    ("attn", SMALL | {"seq": 100, "kv_seq": 135}, {"causal": True, "window_size": 30, **SCALED}),
    ("attn", SMALL | {"seq": 30, "kv_seq": 20}, {"causal": True}),
    ("attn_varlen", SMALL | {"total": 60, "boundaries": 3}, {"causal": True, "window_size": 9, **SCALED}),
    ("forgetting_attn", SMALL, SCALED),
    ("wall_attn", SMALL, {"g_scalar": True, "sink_bias": True, "window_size": 30, **SCALED}),
    ("path_attn", SMALL, {"g": True, **SCALED}),
    ("deltaformer", {"batch": 2, "seq": 70, "heads": 1, "head_dim": 16}, {"beta": True}),
    ("nsa", GROUP | {"seq": 20, "head_dim": 16}, {"block_size": 16, "block_count": 4, "window_size": 7, **SCALED}),
    ("nsa_compression", GROUP | {"seq": 52, "key_dim": 16, "value_dim": 24}, {"block_size": 16, **SCALED}),
]


@pytest.mark.parametrize(("name", "dims", "changes"), CALLS, ids=[call[0] for call in CALLS])
def test_it_passes(name, dims, changes, triton_device):
    assert_passes(name, "fla", small_case(name, dims, **changes), triton_device)


def test_nsa_runs_without_autocast(triton_device, monkeypatch):
    from popcorn.backends.fla import sparse_attention

    real, kind, seen = sparse_attention.parallel_nsa, triton_device.type, []
    monkeypatch.setattr(
        sparse_attention, "parallel_nsa", lambda *a, **k: seen.append(torch.is_autocast_enabled(kind)) or real(*a, **k)
    )
    case = small_case("nsa", GROUP | {"seq": 4, "head_dim": 16}, "float16", False, block_size=16, block_count=4)
    with torch.autocast(kind, torch.bfloat16):
        output = sparse_attention.nsa(*draw(KERNELS["nsa"].spec, case, triton_device).values())
    assert (seen, output.dtype) == ([False], torch.float16)


def test_the_reference_of_nsa_chooses_the_blocks_that_the_library_does(triton_device):
    from fla.ops.nsa.naive import naive_nsa

    case = small_case("nsa", GROUP | {"seq": 45, "head_dim": 16}, "float32", block_size=4, block_count=5)
    given = draw(KERNELS["nsa"].spec, case, triton_device)
    tensors = [given[name] for name in ("q", "k", "v", "g_cmp", "g_slc")]
    torch.testing.assert_close(KERNELS["nsa"].reference(**given), naive_nsa(*tensors, block_counts=5, block_size=4))


def test_packed_sequences_may_be_empty_and_their_boundaries_may_change_in_place(triton_device):
    op = KERNELS["attn_varlen"]
    given = draw(op.spec, small_case(op.spec.name, SMALL | {"total": 20}, "float16", causal=True), triton_device)
    for edges in ([0, 0, 20, 20], [0, 7, 7, 20]):
        given["cu_seqlens"].copy_(torch.tensor(edges))
        torch.testing.assert_close(
            op.definition.named("fla").load()(*map(given.get, op.spec.positional)),
            op.reference(**given),
            atol=4e-3,
            rtol=4e-3,
        )


def test_a_second_order_gradient_is_refused(triton_device):
    op = KERNELS["forgetting_attn"]
    given = draw(op.spec, small_case(op.spec.name, SMALL | {"q_heads": 1, "seq": 4}), triton_device)
    given["q"].requires_grad_()
    output = op.definition.named("fla").load()(*given.values())
    with pytest.raises(DispatchError, match="second-order"):
        torch.autograd.grad(output.sum(), given["q"], create_graph=True)
