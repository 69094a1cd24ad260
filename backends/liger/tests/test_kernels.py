"""Liger's real kernels and the references hold each other: a pass needs both to be right."""

import types

import pytest
import torch
from judging import assert_passes, small_case

from popcorn import KERNELS, DispatchError
from popcorn.declare.samples import draw

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
VOCAB = {"vocab": 24}
DIMS = {
    **{name: {"hidden": 24} for name in ("sparsemax", "dyt", "poly_norm")},
    "group_norm": {"channels": 8},
    "llama4_rope": {"q_heads": 2, "kv_heads": 1, "head_dim": 10},
    "qwen2vl_mrope": {"q_heads": 2, "kv_heads": 1},
    "linear_jsd": {"hidden": 16, "teacher_hidden": 8, "vocab": 24},
    "multi_token_attention": {"batch": 1, "seq": 9, "channels": 2, "out_channels": 3},
    "neighborhood_attn": {"batch": 1, "seq": 19, "heads": 2, "head_dim": 16},
    "embedding": {"vocab": 9, "embedding_dim": 24},
    "int8_int2_matmul": {"inner": 256, "cols": 5},
}
CALLS = [
    *((name, {}) for name in DIMS if name != "multi_token_attention"),
    ("dyt", {"beta": True}),
    ("group_norm", {"num_groups": 2, "bias": True}),
    *((name, {"reduction": each}) for name in ("kl_div", "tvd") for each in ("mean", "sum", "batchmean", "none")),
    ("kl_div", {"log_target": True}),
    *((name, {"beta": beta}) for name in ("jsd", "linear_jsd") for beta in (0.0, 0.2, 1.0)),
    ("linear_jsd", {"temperature": 1.7}),
    ("grpo_offpolicy", {}),
    ("grpo_offpolicy", {"beta": 0.0, "completion_mask": True}),
    ("qwen2vl_mrope", {"mrope_section": (8, 16, 40)}),
    ("neighborhood_attn", {"kernel_size": 5, "dilation": 2, "softmax_scale": 0.1}),
    *(("multi_token_attention", {"dtype": "float32", "padding": size, "bias": size > 0}) for size in (0, 1, 2)),
    ("multi_token_attention", {"grad": False}),
]


@pytest.fixture
def device(triton_device, monkeypatch):
    if triton_device.type == "cpu":
        # The backward of dyt launches one program a multiprocessor, and knows only accelerators.
        monkeypatch.setattr("liger_kernel.ops.dyt.infer_device", lambda: "cuda")
        monkeypatch.setattr(
            "torch.cuda.get_device_properties", lambda _: types.SimpleNamespace(multi_processor_count=2)
        )
    return triton_device


def case_of(name, tokens=6, **changes):
    return small_case(name, DIMS.get(name, VOCAB), tokens=tokens, **changes)


@pytest.mark.parametrize(("name", "changes"), CALLS, ids=str)
def test_it_matches_the_reference(name, changes, device):
    assert_passes(name, "liger", case_of(name, **changes), device)


@pytest.mark.parametrize("name", ["jsd", "tvd", "grpo_offpolicy", "llama4_rope", "int8_int2_matmul"])
def test_what_liger_would_overwrite_survives_every_hazard(name, device):
    assert_passes(name, "liger", case_of(name, tokens=2), device, thorough=True)


@pytest.mark.parametrize("name", ["linear_jsd", "multi_token_attention"])
def test_products_follow_autocast(name, device):
    assert_passes(name, "liger", case_of(name, dtype="float32")._replace(autocast="bfloat16"), device)


@pytest.mark.slow
def test_experts_match_the_reference(device):
    assert_passes("experts", "liger", small_case("experts", {"experts": 3, "hidden": 16, "intermediate": 16}), device)


def test_ligers_embedding_stops_counting_a_frequent_token_in_bfloat16(device):
    case = small_case("embedding", {"vocab": 1, "embedding_dim": 64}, tokens=600)
    arguments = draw(KERNELS["embedding"].spec, case, device)
    weight = arguments["weight"].requires_grad_()
    KERNELS["embedding"](**arguments, backend="liger").sum().backward()
    assert weight.grad.unique().tolist() == [256]
    assert torch.autograd.grad(KERNELS["embedding"].reference(**arguments).sum(), weight)[0].unique().tolist() == [600]


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("sparsemax", {"dim": 0}),
        ("qwen2vl_mrope", {"mrope_section": [16, 24, 25]}),
        ("qwen2vl_mrope", {"mrope_section": [32, 32]}),
        ("multi_token_attention", {"padding": -1}),
    ],
    ids=str,
)
def test_it_refuses_what_its_kernel_would_get_wrong(name, changes, device):
    arguments = draw(KERNELS[name].spec, case_of(name), device)
    with pytest.raises(DispatchError, match="backend 'liger' needs"):
        KERNELS[name](**arguments | changes, backend="liger")


def test_an_embedding_of_no_tokens_is_empty(device):
    weight, indices = torch.ones(4, 8, device=device), torch.zeros(2, 0, dtype=torch.long, device=device)
    assert KERNELS["embedding"](weight, indices, backend="liger").shape == (2, 0, 8)


@pytest.mark.slow
def test_experts_ignore_a_choice_of_no_expert_and_leave_ligers_own_search_alone(device):
    from liger_kernel.ops import fused_moe

    from popcorn.backends.liger import mixture

    case = small_case("experts", {"experts": 2, "top_k": 2, "hidden": 16, "intermediate": 16}, "float32", tokens=3)
    given = draw(KERNELS["experts"].spec, case, device)
    given["choices"] = torch.tensor([[1, 0], [2, 1], [-1, 0]], device=device)
    found = KERNELS["experts"](**given, backend="liger")
    torch.testing.assert_close(found, KERNELS["experts"].reference(**given), rtol=1e-2, atol=1e-2)
    pinned = mixture._FUNCTION.forward.__wrapped__.__globals__["_fused_down_proj_kernel"]
    assert len(pinned.configs) == 1 < len(fused_moe._fused_down_proj_kernel.configs)
