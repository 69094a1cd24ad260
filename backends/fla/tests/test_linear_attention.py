"""FLA's attention over slots, levels and learned memories before the judge."""

import pytest
import torch
from judging import assert_passes, small_case

from popcorn import KERNELS, ArgumentError, DispatchError
from popcorn.declare.samples import draw

pytestmark = pytest.mark.filterwarnings("ignore::popcorn.UnvalidatedWarning", "ignore:Triton>3.2.0")
SMALL = dict.fromkeys(("key_dim", "value_dim", "head_dim", "slots", "channels"), 16)
SMALL |= dict.fromkeys(("batch", "heads", "q_heads", "kv_heads"), 1) | {"seq": 67, "boundaries": 3}
STATES = {"initial_state": True, "output_final_state": True}
PACKED = {"cu_seqlens": True}
CALLS = [
    ("abc", "fla", {}, {}),
    ("abc", "fla", {"seq": 5}, {"softmax_scale": 0.2, "output_final_state": True, "grad": False}),
    ("abc", "fla:recurrent", {"seq": 4}, STATES | PACKED),
    ("gsa", "fla", {}, STATES),
    ("gsa", "fla", {"seq": 1}, STATES | {"grad": False}),
    ("gsa", "fla:recurrent", {"seq": 2, "q_heads": 4, "kv_heads": 2}, STATES | {"softmax_scale": 0.2}),
    ("based", "fla", {}, {}),
    ("based", "fla", {"seq": 1}, {}),
    ("based", "fla", {"seq": 5}, {"use_norm": False, "softmax_scale": 0.2}),
    ("rebased", "fla", {}, {"eps": 0.1}),
    ("rebased", "fla", {"seq": 5}, {"use_scale": False, "use_normalize": False}),
    ("log_linear_attn", "fla", {"key_dim": 64, "seq": 140}, PACKED),
    ("mesa_net", "fla", {}, STATES),
    ("mesa_net", "fla", {"seq": 5}, PACKED | {"grad": False}),
    ("mesa_net_decode", "fla", {"batch": 2, "value_dim": 5}, {"max_cg_iterations": 2, "grad": False}),
    ("rwkv4", "fla", {"batch": 2, "seq": 4}, {}),
    ("titans_linear", "fla", {"seq": 19}, STATES),
    ("titans_linear", "fla", {"seq": 35}, {"chunk_size": 32, "eps": 0.1, "grad": False}),
    ("ttt", "fla", {"seq": 19}, STATES),
    ("ttt", "fla", {"seq": 40}, PACKED | {"mini_batch_size": 32, "eps": 0.1, "grad": False}),
]


@pytest.mark.parametrize(("name", "backend", "dims", "changes"), CALLS, ids=[" ".join(call[:2]) for call in CALLS])
def test_it_matches_the_reference(name, backend, dims, changes, triton_device):
    assert_passes(name, backend, small_case(name, SMALL | dims, **changes), triton_device)


def drawn(name, dims, device):
    return draw(KERNELS[name].spec, small_case(name, SMALL | dims), device)


def test_too_few_levels_are_refused_and_not_taken_for_zeros(triton_device):
    given = drawn("log_linear_attn", {"key_dim": 64}, triton_device)
    with pytest.raises(ArgumentError, match="expected 8 levels for 67 tokens, got 7"):
        KERNELS["log_linear_attn"](**given | {"level_scales": given["level_scales"][..., :7]}, backend="fla")


def test_every_result_refuses_a_second_order_gradient(triton_device):
    given = drawn("rwkv4", {"seq": 2}, triton_device)
    given["k"].requires_grad_()
    for result in KERNELS["rwkv4"](**given, backend="fla"):
        with pytest.raises(DispatchError, match="second-order"):
            torch.autograd.grad(result.sum(), given["k"], create_graph=True)
