"""The decoding kernels before the judge: in the interpreter, or on the GPU if there is one."""

import pytest
import torch
from judging import assert_passes, small_case

import popcorn

TRITON = "popcorn:triton"
EVERYTHING = {"window_size": 70, "softcap": 2.0, "sinks": True}
BIASES = dict.fromkeys(("q_bias", "k_bias", "v_bias"), True)
on_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.fixture
def device(triton_device, monkeypatch):
    """The interpreter splits a cache as a GPU would."""
    if triton_device.type == "cpu":
        monkeypatch.setattr("popcorn.backends.popcorn.configs.capacity", lambda device: (4, 0))
    return triton_device


def attention(batch, capacity, heads=(2, 1, 24), dtype="bfloat16", **options):
    dims = dict(zip(("q_heads", "kv_heads", "head_dim"), heads, strict=True))
    return small_case("decode_attn", dims | {"batch": batch, "capacity": capacity}, dtype, False, **options)


def test_attention_under_every_hazard(device):
    assert_passes("decode_attn", TRITON, attention(1, 80, **EVERYTHING), device, thorough=True)


@pytest.mark.parametrize(
    "case",
    [
        attention(1, 700),
        attention(3, 300, (6, 2, 18), "float16"),
        attention(2, 300, (20, 1, 136), window_size=130),
        attention(2, 9, window_size=1),
        attention(2, 0),
    ],
    ids=str,
)
def test_attention_over_shares_of_a_cache(case, device):
    assert_passes("decode_attn", TRITON, case, device)


def test_attention_does_not_round_the_rotated_query(device):
    """Two keys whose logits differ only by what bfloat16 would round away from the query."""
    q, cos, sin = (torch.zeros(shape) for shape in ((1, 1, 16), (1, 16), (1, 16)))
    k_cache, v_cache = torch.zeros(2, 1, 1, 2, 16)
    q[..., [0, 1, 8]], cos[:], sin[:, [0, 8]] = 256.0, 1.0, -(2.0**-9)
    k_cache[0, 0, 0, 0] = k_cache[0, 0, 1, 1] = v_cache[0, 0, 0] = 1.0
    floats = [each.to(device, torch.bfloat16) for each in (q, 0 * q, 0 * q, k_cache, v_cache, cos, sin)]
    span = torch.tensor([[0], [2]], device=device)
    kernel = popcorn.KERNELS["decode_attn"].definition.named(TRITON).load()
    output, _ = kernel(*floats[:5], *span, *floats[5:], 1.0, None, None, None)
    torch.testing.assert_close(output, torch.full_like(output, 0.5).sigmoid())


@pytest.mark.parametrize(("name", "changes"), [("decode_qkv", {"k_bias": True}), ("decode_glu", {})])
def test_products_under_every_hazard(name, changes, device):
    assert_passes(name, TRITON, small_case(name, {"hidden": 35}, grad=False, **changes), device, thorough=True)


@pytest.mark.parametrize("rows", [1, 19, 70])
@pytest.mark.parametrize(("name", "changes"), [("decode_qkv", BIASES), ("decode_glu", {"gate": "geglu"})])
def test_products_in_each_tile(name, changes, rows, device):
    assert_passes(name, TRITON, small_case(name, None, "float16", False, rows, **changes), device)


@on_gpu
@pytest.mark.parametrize(("batch", "capacity", "width"), [(1, 768, 64), (32, 768, 64), (2, 40000, 128), (3, 700, 256)])
def test_attention_at_models_sizes(batch, capacity, width, device):
    assert_passes("decode_attn", TRITON, attention(batch, capacity, (32, 8, width)), device)
