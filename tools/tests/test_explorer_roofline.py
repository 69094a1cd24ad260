import pytest
import torch
from jaxtyping import Float
from torch import Tensor

import popcorn
from popcorn.bench import roofline
from popcorn.bench.roofline import Work, best_seen, floor_us, work_of
from popcorn.declare.annotations import declare
from popcorn.declare.plan import dims_for, usual_case
from popcorn.declare.samples import draw

HEAD = {"...": 8192, "hidden": 4096, "vocab": 128256}
GROUPED = [popcorn.Rule("k", "kv_heads to divide heads", lambda dims: dims["heads"] % dims["kv_heads"] == 0)]


def case_of(name, dims, grad):
    spec = popcorn.KERNELS[name].spec
    return spec, usual_case(spec, dims, "bfloat16", grad)


def attention(
    q: Float[Tensor, "heads seq width"], k: Float[Tensor, "kv_heads seq width"], causal: bool = False
) -> Float[Tensor, "heads seq width"]:
    k = k.repeat_interleave(len(q) // len(k), 0)
    return (q @ k.mT).softmax(-1) @ k


def fused_attention(q: Float[Tensor, "heads seq width"], k: Float[Tensor, "kv_heads seq width"], causal: bool = False):
    return torch.nn.functional.scaled_dot_product_attention(q[None], k[None], k[None], enable_gqa=True)[0]


@pytest.mark.parametrize("grad", [False, True])
def test_each_input_output_and_gradient_moves_once(grad):
    spec, case = case_of("rms_norm", {"...": 100, "normalized_shape": 64}, grad)
    assert work_of(spec, case) == Work((1 + grad) * 2 * (2 * 100 * 64 + 64), 0)
    assert floor_us(spec, case, "NVIDIA H200") == pytest.approx(work_of(spec, case).bytes / 4.19e6)
    assert floor_us(spec, case, "an unknown GPU") is None


@pytest.mark.parametrize("name", ["attn", "wall_attn", "nsa_compression"])
def test_flops_are_counted_on_tiny_inputs_however_long_an_ops_checks_are(name, monkeypatch):
    spec, drawn = popcorn.KERNELS[name].spec, []
    monkeypatch.setattr(roofline, "_laws", {})
    monkeypatch.setattr(roofline, "draw", lambda spec, case, device: drawn.append(case) or draw(spec, case, device))
    roofline.matrix_flops(spec, usual_case(spec, dims_for(spec, 4096, spec.sizes.models[0]), "bfloat16", True))
    assert 0 < max(case.dims["seq"] for case in drawn) <= 16


def test_a_product_costs_one_more_for_each_factor_that_learns():
    product = 2 * 8192 * 4096 * 128256
    spec, case = case_of("linear_cross_entropy", HEAD, grad=True)
    assert [work_of(spec, case._replace(grad=grad)).flops for grad in [(), ("x",), ("x", "weight")]] == [
        product,
        2 * product,
        3 * product,
    ]
    assert floor_us(spec, case, "NVIDIA H200") == pytest.approx(33_000, rel=0.01)


@pytest.mark.parametrize("reference", [attention, fused_attention])
@pytest.mark.parametrize("causal", [False, True])
def test_attention_grows_with_the_square_of_its_length_and_a_causal_one_does_half(reference, causal):
    sizes = popcorn.Sizes(checks={"aligned": {"heads": 2, "kv_heads": 2, "width": 8}})
    spec = declare(reference, lengths=["seq"], rules=GROUPED, sizes=sizes)
    case = usual_case(
        spec, {"heads": 32, "kv_heads": 8, "seq": 5000, "width": 96}, "bfloat16", False, {"causal": causal}
    )
    assert work_of(spec, case).flops == 4 * 32 * 5000**2 * 96 / (1 + causal)


def test_flops_are_unknown_where_the_reference_must_not_run_or_does_not_scale():
    calls = []

    def loops(x: Float[Tensor, "... hidden"]):
        calls.append(x)

    def pads(x: Float[Tensor, "... hidden"]):
        return x @ x.new_ones(x.shape[-1], x.shape[-1] + 1)

    def raises(x: Float[Tensor, "... hidden"]):
        raise ValueError

    for spec in declare(loops, empty_results=lambda arguments: arguments["x"]), declare(pads), declare(raises):
        assert work_of(spec, usual_case(spec, {"...": 10, "hidden": 100}, "float32", False)) == Work(4000, None)
    assert calls == []


def test_an_unknown_device_gets_the_best_rates_in_its_records():
    rates = best_seen([(Work(1000, 0), 10.0), (Work(100, 8000), 4.0), (Work(5000, None), 0.0)])
    assert rates[:2] == (100, 2000) and rates.floor_us(Work(1000, 40_000)) == 20
    assert best_seen([]) is None
