"""Dropout, torch's own kernel in the reference, and what was written before attention had sinks and dropout."""

import json

import pytest
import torch
from judging import small_case

import popcorn
from popcorn import ArgumentError, DispatchError, FileFormatError
from popcorn.compile import boundary
from popcorn.declare.plan import plan
from popcorn.kernels import attn, attn_varlen
from popcorn.kernels.attention import _scores
from popcorn.workload.items import read_workload

pytestmark = pytest.mark.filterwarnings("ignore::popcorn.UnvalidatedWarning")
GPU = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", torch.bfloat16) if GPU else ("cpu", torch.float32)
TOKENS = 32


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def showing_weights():
    """The values are one-hot, so an output holds its weights."""
    q, k = (torch.randn(1, TOKENS, 4, TOKENS, device=DEVICE, dtype=DTYPE) / 2 for _ in range(2))
    v = torch.eye(TOKENS, device=DEVICE, dtype=DTYPE)[None, :, None].repeat(1, 1, 4, 1)
    return q, k, v.requires_grad_()


def packed(q, k, v, **options):
    edges = torch.tensor([0, 20, TOKENS], dtype=torch.int32, device=q.device)
    return attn_varlen(q[0], k[0], v[0], edges, **options)[None]


def assert_drops_a_quarter_in_both_passes(function, **options):
    q, k, v = showing_weights()
    whole, dropped = function(q, k, v, **options).float(), function(q, k, v, **options, dropout_p=0.25)
    kept = dropped != 0
    torch.testing.assert_close(dropped.float(), whole * kept / 0.75, rtol=0.03, atol=1e-6)
    assert 0.7 < kept.sum() / (whole != 0).sum() < 0.8
    upstream = torch.randn_like(dropped)
    expected = torch.einsum("bqhk,bqhd->bkhd", dropped.float(), upstream.float())
    torch.testing.assert_close(torch.autograd.grad(dropped, v, upstream)[0].float(), expected, rtol=0.03, atol=0.03)


@pytest.mark.parametrize("function", [attn, packed])
@pytest.mark.parametrize("options", [{}, {"window_size": 9}, {"softcap": 2.0}])
def test_dropout_drops_weights_and_its_backward_drops_the_same(function, options, monkeypatch):
    monkeypatch.setattr(_scores, "BLOCK_ELEMENTS", 1000)
    assert_drops_a_quarter_in_both_passes(function, causal=True, **options)


def test_compiled_dropout_does_not_draw_again_in_the_backward():
    torch.compiler.reset()
    assert_drops_a_quarter_in_both_passes(torch.compile(packed, backend="aot_eager"), causal=True)


def test_only_the_reference_takes_dropout(tmp_path):
    q, k, v = showing_weights()
    assert "random" in str(attn.explain(q, k, v, dropout_p=0.1))
    assert not attn(q, k, v, dropout_p=1.0).any()
    assert not any(item.case.options["dropout_p"] for item in plan(attn.spec, "cuda"))
    with pytest.raises(DispatchError, match="only 'torch' takes calls with dropout_p"):
        attn(q, k, v, dropout_p=0.1, backend="inductor")
    with pytest.raises(ArgumentError, match="'dropout_p': expected a finite number from 0 up to 1"):
        attn(q, k, v, dropout_p=1.5)
    line = {"op": "attn", "dims": small_case("attn").dims, "dtype": "bf16", "options": {"dropout_p": 0.1}}
    (tmp_path / "workload.jsonl").write_text(json.dumps(line))
    with pytest.raises(FileFormatError, match="dropout_p makes the result random"):
        read_workload(tmp_path / "workload.jsonl")


def test_an_implementation_without_the_added_parameters_gets_only_calls_without_them(monkeypatch):
    monkeypatch.setattr(attn.definition, "implementations", attn.definition.implementations)

    @attn.register("earlier")
    def _(q, k, v, causal, softmax_scale, window_size, softcap):
        return -attn.reference(q, k, v, causal, softmax_scale, window_size, softcap)

    q, k, v = showing_weights()
    torch.testing.assert_close(attn(q, k, v, True, backend="earlier"), -attn.reference(q, k, v, True))
    with pytest.raises(DispatchError, match="needs sinks=None"):
        attn(q, k, v, sinks=q[0, 0, :, 0], backend="earlier")


def test_only_the_last_parameters_can_have_been_added():
    def scaled(x: attn.reference.__annotations__["q"], by: float = 1.0, shift: float = 0.0):
        return x * by + shift

    with pytest.raises(popcorn.DeclarationError, match="added must list its last parameters"):
        popcorn.register_kernel(added=("by",))(scaled)


def test_a_program_exported_without_the_added_parameters_runs():
    q, k, v = showing_weights()
    options = {"causal": True, "softmax_scale": None, "window_size": None, "softcap": None}
    tensors = dict.fromkeys("qkv", str(DTYPE)[6:]), {name: [0, 1, 2, 3] for name in "qkv"}
    call = boundary.GraphCall("attn", "torch", "", *tensors, options, None, 1, (), False)
    torch.testing.assert_close(boundary.forward([q, k, v], call.text())[0], attn.reference(q, k, v, True))


@pytest.mark.skipif(not GPU, reason="needs a CUDA GPU")
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("seq", "window"), [(300, 1), (300, 70), (300, 2**31 - 1), (90, 70), (90, None), (1, 70), (1, 999)]
)
def test_the_reference_needs_no_mask_for_a_window_or_a_cache(seq, window, causal):
    q = torch.randn(2, seq, 4, 64, device=DEVICE, dtype=DTYPE, requires_grad=True)
    k, v = (torch.randn(2, 2, 300, 64, device=DEVICE, dtype=DTYPE).transpose(1, 2).requires_grad_() for _ in range(2))
    saved, upstream = [], torch.randn_like(q)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape[-1:]) or x, lambda x: x):
        found = attn.reference(q, k, v, causal, None, window)
    assert seq == 300 or (300,) not in saved
    truth = attn.reference(q.double(), k.double(), v.double(), causal, None, window)
    both = ((y, *torch.autograd.grad(y, (q, k, v), upstream.to(y.dtype))) for y in (found, truth))
    for ours, true in zip(*both, strict=True):
        assert (ours - true).norm() < 0.01 * true.norm() + 0.01
