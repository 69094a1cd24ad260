import itertools

import pytest
import torch
from jaxtyping import Float
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

import popcorn
from popcorn.bench import roofline
from popcorn.bench.flop_formulas import FORMULAS
from popcorn.bench.roofline import Work, best_seen, floor_us, work_of
from popcorn.declare.annotations import declare
from popcorn.declare.plan import check_cases, dims_for, usual_case
from popcorn.declare.samples import draw

HEAD = {"...": 8192, "hidden": 4096, "vocab": 128256}
GROUPED = [popcorn.Rule("k", "kv_heads to divide heads", lambda dims: dims["heads"] % dims["kv_heads"] == 0)]


def case_of(name, dims, grad, **options):
    spec = popcorn.KERNELS[name].spec
    return spec, usual_case(spec, dims, "bfloat16", grad, options)


def counted_by_torch(spec, case):
    arguments = draw(spec, case, torch.device("cpu"))
    for name in case.grad:
        arguments[name].requires_grad_()
    with FlopCounterMode(display=False) as counter:
        results = spec.call(spec.reference, arguments)
        results = results if isinstance(results, tuple) else (results,)
        if case.grad:
            sum(result.sum() for result in results if result is not None).backward()
    return counter.get_total_flops()


def pairs_that_matter(spec, case, **given):
    """With one head and the identity for values, a result is not zero just where its query saw its key."""
    arguments = draw(spec, case, torch.device("cpu")) | given
    values = arguments["v"]
    keys = values.numel() // values.shape[-1]
    arguments["v"] = torch.eye(keys, values.shape[-1]).reshape(values.shape)
    results = spec.call(spec.reference, arguments)
    return int((results[0] if isinstance(results, tuple) else results).count_nonzero())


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


def test_flops_are_counted_on_tiny_inputs_however_long_an_ops_checks_are(monkeypatch):
    sizes = popcorn.Sizes(checks={"aligned": {"heads": 2, "kv_heads": 2, "width": 8, "seq": 1100}})
    spec, drawn = declare(attention, lengths=["seq"], rules=GROUPED, sizes=sizes), []
    monkeypatch.setattr(roofline, "_laws", {})
    monkeypatch.setattr(roofline, "draw", lambda spec, case, device: drawn.append(case) or draw(spec, case, device))
    roofline.matrix_flops(spec, usual_case(spec, dims_for(spec, 4096, {"heads": 4, "kv_heads": 2}), "bfloat16", True))
    assert 0 < max(case.dims["seq"] for case in drawn) <= 16


@pytest.mark.parametrize("name", [n for n in popcorn.KERNELS if n not in FORMULAS or n in ("momoe", "experts")])
def test_a_count_is_what_torchs_counter_finds_in_the_reference(name):
    spec = popcorn.KERNELS[name].spec
    for item in check_cases(spec, "cpu")[:2]:
        flops = roofline.matrix_flops(spec, item.case)
        uncounted = name == "solve_tril" or (spec.empty_results and name not in FORMULAS)
        assert flops == (None if uncounted else counted_by_torch(spec, item.case))


def test_one_query_against_a_cache_and_a_window():
    dims = {"batch": 16, "seq": 1, "q_heads": 32, "head_dim": 128, "kv_seq": 4096, "kv_heads": 8}
    assert work_of(*case_of("attn", dims, False, causal=True)).flops == 4 * 16 * 32 * 4096 * 128 == 1_073_741_824
    assert work_of(*case_of("attn", dims, False, causal=True, window_size=1024)).flops == 4 * 16 * 32 * 1024 * 128
    spec, case = case_of("attn", dims, True)
    by_grad = [work_of(spec, case._replace(grad=grad)).flops / 2**29 for grad in [("v",), ("q",), ("q", "k", "v")]]
    assert by_grad == [3, 4, 6]


MASKS = [{"causal": causal, "window_size": window} for causal in (False, True) for window in (None, 1, 4, 30)]
MASKED = [
    *(("attn", {"seq": seq}, mask) for seq, mask in itertools.product((1, 7, 12, 20), MASKS)),
    *(("attn_varlen", {"total": 11, "boundaries": 4}, mask) for mask in MASKS),
    *((name, {}, {}) for name in ("forgetting_attn", "wall_attn", "based", "rebased")),
    ("wall_attn", {}, {"window_size": 5}),
    *(("neighborhood_attn", {}, {"dilation": dilation}) for dilation in (1, 5)),
    ("nsa_compression", {"seq": 100}, {"block_size": 32}),
]


@pytest.mark.parametrize(("name", "dims", "options"), MASKED, ids=str)
def test_attention_counts_the_pairs_that_its_reference_leaves_unmasked(name, dims, options):
    spec = popcorn.KERNELS[name].spec
    sizes = {"seq": 12, "kv_seq": 12, "head_dim": 16, "key_dim": 8, "value_dim": 16} | dims
    case = usual_case(spec, {dim: sizes.get(dim, 1) for dim in spec.dims}, "float32", False, options)
    given = {"cu_seqlens": torch.tensor([0, 4, 8, 11], dtype=torch.int32)} if "total" in dims else {}
    widths = 8 + 16 if "key_dim" in spec.dims else 16 + 16
    assert roofline.matrix_flops(spec, case) == 2 * widths * pairs_that_matter(spec, case, **given)


@pytest.mark.parametrize("grad", [False, True])
def test_a_causal_convolution_counts_the_outputs_on_and_under_the_diagonal(grad):
    spec = popcorn.KERNELS["multi_token_attention"].spec
    case = usual_case(spec, dims_for(spec, 11, spec.sizes.checks["aligned"]), "float32", grad)
    assert roofline.matrix_flops(spec, case) == counted_by_torch(spec, case) * 45 / 81


def test_a_product_costs_one_more_for_each_factor_that_learns():
    product = 2 * 8192 * 4096 * 128256
    spec, case = case_of("linear_cross_entropy", HEAD, grad=True)
    assert [work_of(spec, case._replace(grad=grad)).flops for grad in [(), ("x",), ("x", "weight")]] == [
        product,
        2 * product,
        3 * product,
    ]
    assert floor_us(spec, case, "NVIDIA H200") == pytest.approx(31_400, rel=0.01)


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
