"""The references of attention over slots, levels and learned memories: their definitions, and their states."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from judging import small_case
from torch.testing import assert_close

from popcorn import KERNELS, ArgumentError
from popcorn.declare.samples import draw

pytestmark = pytest.mark.filterwarnings("ignore::popcorn.UnvalidatedWarning")
LENGTH = 11
DIMS = {"batch": 2, "seq": LENGTH, "key_dim": 4, "value_dim": 3, "head_dim": 4, "slots": 5, "channels": 3}
STATEFUL = ["abc", "gsa", "log_linear_attn", "mesa_net", "ttt"]


def drawn(name, dims=None, **changes):
    case = small_case(name, DIMS | (dims or {}), "float64", grad=False, **changes)
    return draw(KERNELS[name].spec, case, torch.device("cpu"))


def call(name, given, start=0, end=None, **changes):
    """On the tokens from `start` to `end`."""
    spec = KERNELS[name].spec
    by_token = [param.name for param in spec.tensors if "seq" in [axis.name for axis in param.pattern]]
    return KERNELS[name](**given | {key: given[key][:, start:end] for key in by_token} | changes)


@pytest.mark.parametrize("name", STATEFUL)
def test_prefill_and_then_steps_equal_one_long_call(name):
    # Test-time training steps by a mini-batch.
    cuts, changes = ([0, 6, 6, 8, 10, 11], {"mini_batch_size": 2}) if name == "ttt" else ([0, 5, *range(5, 12)], {})
    given, state, outputs = drawn(name, output_final_state=True, **changes), None, []
    for start, end in itertools.pairwise(cuts):
        seen = {"offsets": torch.full((2,), start)} if name == "log_linear_attn" and start else {}
        output, state = call(name, given, start, end, initial_state=state, **seen)
        outputs.append(output)
    assert_close((torch.cat(outputs, 1), state), call(name, given))


@pytest.mark.parametrize("resumed", [False, True])
@pytest.mark.parametrize("name", STATEFUL)
def test_a_packed_call_equals_separate_ones(name, resumed):
    present = dict.fromkeys(["initial_state", "offsets"], resumed)
    given = drawn(name, {"batch": 1, "boundaries": 4}, output_final_state=True, cu_seqlens=True, **present)
    edges, alone = [0, 4, 4, LENGTH], []
    for row, (start, end) in enumerate(itertools.pairwise(edges)):
        own = {key: given[key][row : row + 1] for key in present if given.get(key) is not None}
        alone.append(call(name, given, start, end, cu_seqlens=None, **own))
    outputs, states = zip(*alone, strict=True)
    assert_close(call(name, given, cu_seqlens=torch.tensor(edges)), (torch.cat(outputs, 1), torch.cat(states)))


def attention_over_slots(given, weights):
    """`weights` is [batch, token, earlier token, heads, slots]."""
    group = given["q"].shape[2] // given["k"].shape[2]
    keys, values = (torch.einsum("btihm,bihd->bthmd", weights, given[x]).repeat_interleave(group, 2) for x in "kv")
    return F.scaled_dot_product_attention(given["q"][..., None, :], keys, values).squeeze(-2)


def test_abc_and_gsa_are_attention_over_weighted_sums_of_the_past():
    future = ~torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril()[..., None, None]
    given = drawn("abc")
    weights = given["s"][:, None].where(~future, -torch.inf).softmax(2)
    assert_close(call("abc", given), attention_over_slots(given, weights))
    given = drawn("gsa")
    decay = given["g"].cumsum(1)
    weights = (decay[:, :, None] - decay[:, None]).masked_fill(future, -torch.inf).exp() * given["s"][:, None]
    assert_close(call("gsa", given), attention_over_slots(given, weights))


@pytest.mark.parametrize("name", ["based", "rebased"])
def test_polynomial_weights_are_linear_attention_over_a_feature_map(name):
    def features(x):
        x = x * x.shape[-1] ** -0.25
        pairs = (x[..., None] * x[..., None, :]).flatten(-2)
        return pairs if name == "rebased" else torch.cat((torch.ones_like(x[..., :1]), x, pairs / 2**0.5), -1)

    given = drawn(name)
    q, k, v = features(given["q"]), features(given["k"]), F.pad(given["v"], (0, 1), value=1)
    sums = torch.einsum("bthf,bthfv->bthv", q, (k[..., None] * v[..., None, :]).cumsum(1))
    assert_close(call(name, given), sums[..., :-1] / (sums[..., -1:] + given.get("eps", 1e-6)))
    assert_close(call(name, given, **{"use_norm" if name == "based" else "use_normalize": False}), sums[..., :-1])


def test_log_linear_attention_pair_by_pair():
    given = drawn("log_linear_attn")
    q, k, v, g, scales = (given[key] for key in ("q", "k", "v", "g", "level_scales"))
    expected = torch.zeros_like(v)
    for i, t in itertools.combinations_with_replacement(range(LENGTH), 2):
        weight = scales[:, t, :, (t ^ i).bit_length()] * g[:, i + 1 : t + 1].sum(1).exp() * (q[:, t] * k[:, i]).sum(-1)
        expected[:, t] += weight[..., None] * v[:, i]
    assert_close(call("log_linear_attn", given), expected)


def test_rwkv4_is_a_softmax_over_the_past_and_resumes_from_its_state():
    given = drawn("rwkv4")
    given["state"] = torch.tensor([0, 0, -1e30], dtype=torch.float64)[:, None, None].expand(2, 3, 1, 3)
    given["k"] = given["k"] + 1000
    age = (torch.arange(LENGTH)[:, None] - torch.arange(LENGTH))[..., None]
    bias = torch.where(age == 0, given["u"], (1 - age) * given["w"].exp()).masked_fill(age < 0, -torch.inf)
    expected = ((given["k"][:, None] + bias).softmax(2) * given["v"][:, None]).sum(2)
    first, state = call("rwkv4", given, 0, 7)
    assert_close(torch.cat((first, call("rwkv4", given, 7, state=state)[0]), 1), expected)


def test_mesa_net_is_a_ridge_regression_and_its_decoder_continues_it():
    given = drawn("mesa_net", output_final_state=True)
    q, k, v, g, beta = (given[key].transpose(1, 2) for key in ("q", "k", "v", "g", "beta"))
    roots = (beta * (g.sum(2, keepdim=True) - g.cumsum(2)).exp()).sqrt()[..., None]
    ridge = given["lamb"].sqrt().diag_embed().expand(2, -1, -1, -1)
    fit = torch.linalg.lstsq(torch.cat((roots * k, ridge), 2), torch.cat((roots * v, 0 * ridge), 2)).solution
    output, state = call("mesa_net", given)
    assert_close(output[:, -1], (q[:, :, -1:] @ fit).squeeze(2))

    earlier = call("mesa_net", given, 0, -1)[1].chunk(2, -1)
    last = [each[:, :, -1] for each in (q, k, v, g)]
    decoded, *states = KERNELS["mesa_net_decode"](*last, given["lamb"], beta[:, :, -1], *earlier)
    assert_close(torch.cat(states, -1), state)
    # The guard of 1e-5 stops the solver at a residual of about its square root.
    assert_close(decoded, output[:, -1], rtol=0, atol=3e-3)


def test_ttt_takes_a_gradient_step():
    given = drawn("ttt", initial_state=True, output_final_state=True)
    layer = given["initial_state"].clone().requires_grad_()

    def apply(layer, x):
        y = torch.einsum("bthk,bhkv->bthv", x, layer[:, :, :-1]) + layer[:, None, :, -1]
        return y, F.layer_norm(y, [4], eps=given["eps"]) * given["w"] + given["b"]

    loss = (apply(layer, given["k"])[1] - (given["v"] - given["k"])).square().sum() / 2
    trained = layer - given["eta"][:, -1, :, None, None] * torch.autograd.grad(loss, layer)[0]
    output, state = call("ttt", given)
    assert_close((output[:, -1], state), (sum(apply(trained, given["q"] / 2))[:, -1], trained))


def test_titans_without_momentum_resumes_at_a_chunks_start():
    given = drawn("titans_linear", chunk_size=4, output_final_state=True)
    given["eta"] = torch.zeros_like(given["eta"])
    first, state = call("titans_linear", given, 0, 8)
    rest, state = call("titans_linear", given, 8, initial_state=state)
    assert_close((torch.cat((first, rest), 1), state), call("titans_linear", given))
    assert call("titans_linear", given, output_final_state=False)[1] is None


@pytest.mark.parametrize(
    ("name", "argument", "change"),
    [
        ("gsa", "q", lambda given: {"q": given["q"][:, :, :3]}),
        ("abc", "initial_state", lambda given: {"initial_state": given["initial_state"][..., :-1]}),
        ("ttt", "mini_batch_size", lambda given: {"mini_batch_size": 0}),
        ("log_linear_attn", "offsets", lambda given: {"offsets": None}),
        ("log_linear_attn", "offsets", lambda given: {"offsets": -given["offsets"]}),
        ("log_linear_attn", "level_scales", lambda given: {"offsets": given["offsets"] + 2**20}),
    ],
)
def test_a_wrong_call_names_its_argument(name, argument, change):
    given = drawn(name, initial_state=True, offsets=True)
    with pytest.raises(ArgumentError, match=f"argument '{argument}'"):
        call(name, given, **change(given))
