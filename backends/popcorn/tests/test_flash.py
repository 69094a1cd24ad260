"""The Triton attention before the judge: in the interpreter, or on the GPU if there is one."""

import pytest
import torch
from judging import assert_passes, small_case

from popcorn import KERNELS, DispatchError
from popcorn.declare.samples import draw
from popcorn.measure.judge import judge

TRITON = "popcorn:triton"
HEADS = {"q_heads": 2, "kv_heads": 1, "head_dim": 24}
EVERYTHING = {"causal": True, "window_size": 5, "softcap": 2.0, "sinks": True}
on_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.fixture(params=[False])
def small_tiles(request, triton_device, monkeypatch):
    """So that the interpreter meets whole, edge and skipped steps at a few dozen tokens. A GPU keeps its own."""
    from popcorn.backends.popcorn import configs

    if triton_device.type == "cpu":
        tiles = configs.AttentionTiles(configs.Tile(8, 16), configs.Tile(16, 32), configs.Tile(8, 16), request.param)
        monkeypatch.setattr(configs, "attention_tiles", lambda width, device: tiles)
    return 1 if triton_device.type == "cpu" else 8


def test_every_hazard(triton_device):
    dims = HEADS | {"q_heads": 1, "batch": 1, "seq": 9, "kv_seq": 9}
    assert_passes("attn", TRITON, small_case("attn", dims, **EVERYTHING), triton_device, thorough=True)


@pytest.mark.parametrize(
    ("seq", "kv_seq", "causal", "window"),
    [
        (41, 41, True, None),
        (41, 41, False, 26),
        (19, 60, True, 27),
        (50, 13, True, None),
        (50, 13, False, 16),
        (1, 33, False, None),
    ],
)
def test_masks_across_several_tiles(seq, kv_seq, causal, window, triton_device, small_tiles):
    dims = HEADS | {"batch": 1 + (seq < 20), "seq": seq * small_tiles, "kv_seq": kv_seq * small_tiles}
    case = small_case("attn", dims, "float16", causal=causal, window_size=window and window * small_tiles)
    assert_passes("attn", TRITON, case, triton_device)


@pytest.mark.parametrize(("options", "small_tiles"), [({}, False), (EVERYTHING, True)], indirect=["small_tiles"])
def test_packed_sequences_that_are_empty_or_end_on_a_tiles_edge(options, triton_device, small_tiles):
    op, edges = KERNELS["attn_varlen"], torch.tensor([0, 0, 15, 16, 16, 32, 53, 53]) * small_tiles
    case = small_case(op.name, HEADS | {"total": int(edges[-1]), "boundaries": len(edges)}, **options)
    arguments = draw(op.spec, case, triton_device) | {"cu_seqlens": edges.to(triton_device, torch.int32)}
    verdict = judge(op.spec, op[TRITON], case, arguments, triton_device, thorough=False)
    assert verdict.status == "pass", verdict.reason


def test_a_tile_finds_its_sequence_among_more_than_one_search_covers(triton_device):
    dims = {"q_heads": 1, "kv_heads": 1, "head_dim": 24, "total": 30, "boundaries": 132}
    assert_passes("attn_varlen", TRITON, small_case("attn_varlen", dims, grad=False), triton_device)


def test_it_keeps_the_views_that_it_was_given_and_refuses_a_second_order(triton_device):
    projected = torch.randn(1, 9, 4, 24, dtype=torch.bfloat16, device=triton_device, requires_grad=True)
    output = KERNELS["attn"](*projected.split([2, 1, 1], 2), True, backend=TRITON)
    assert {each.untyped_storage().data_ptr() for each in output.grad_fn.saved_tensors[:3]} == {projected.data_ptr()}
    with pytest.raises(DispatchError, match="backend='torch'"):
        torch.autograd.grad(output.sum(), projected, create_graph=True)


@on_gpu
def test_it_repeats_bit_for_bit_without_waiting():
    op = KERNELS["attn_varlen"]
    given = draw(op.spec, small_case(op.name, HEADS, tokens=3000, **EVERYTHING), torch.device("cuda", 0))
    leaves = [given[name].requires_grad_() for name in ("q", "k", "v", "sinks")]

    def results():
        output = op(**given, backend=TRITON)
        return output, *torch.autograd.grad(output, leaves, output.detach())

    first = results()
    torch.cuda.set_sync_debug_mode("error")
    try:
        again = results()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(map(torch.equal, first, again))
