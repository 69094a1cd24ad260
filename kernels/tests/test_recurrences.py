"""The recurrences' references, and the short convolution's, against closed forms and against themselves in pieces."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from judging import small_case

from popcorn import KERNELS, ArgumentError
from popcorn.declare.samples import draw
from popcorn.kernels.linear_attention import _scan
from popcorn.measure.trial import as_outputs

pytestmark = pytest.mark.filterwarnings("ignore::popcorn.UnvalidatedWarning")
SEQ, HEADS, KEYS = 7, 3, 4
DIMS = {"seq": SEQ, "heads": HEADS, "key_dim": KEYS, "value_dim": 5, "hidden": 5, "channels": 5, "width": 3}
DIMS["value_heads"] = HEADS
EYE, HEAD = torch.eye(KEYS, dtype=torch.float64), torch.arange(HEADS, dtype=torch.float64)


def outer(left, right):
    return torch.einsum("...i,...j->...ij", left, right)


def times(scalars, matrices):
    return scalars[..., None, None] * matrices


def erasing(k, beta):
    return EYE - times(beta, outer(k, k))


# Each op as S = A S + c v^T: its arguments give A and c.
LINEAR_FORMS = {
    "gla": lambda k, g, **_: (g.exp().diag_embed(), k),
    "simple_gla": lambda k, g, **_: (times(g.exp(), EYE), k),
    "retention": lambda k, **_: (times(torch.tensor([31 / 32, 63 / 64, 127 / 128]), EYE), k),
    "lightning_attn": lambda k, **_: (times((-HEAD * 8 / HEADS * 7 / 24).exp(), EYE), k),
    "delta_rule": lambda k, beta, **_: (erasing(k, beta), beta[..., None] * k),
    "gated_delta_rule": lambda k, g, beta, **_: (times(g.exp(), erasing(k, beta)), beta[..., None] * k),
    "kda": lambda k, g, beta, **_: (erasing(k, beta) @ g.exp().diag_embed(), beta[..., None] * k),
    "comba": lambda k, p, g, beta, **_: (times(g.exp(), EYE) - times(beta, outer(k, p)), beta[..., None] * k),
    "iplr_delta_rule": lambda k, a, b, **_: (EYE + outer(b, a), k),
    "rwkv7": lambda k, w, a, b, **_: (w.exp().diag_embed() + outer(b, a), k),
}
OPS = [*LINEAR_FORMS, "linear_attn", "gated_delta_product", "gated_oja_rule", "rwkv6", "hgrn", "causal_conv1d"]
STATES = ("initial_state", "initial_key_sum")
FULL = dict.fromkeys((*STATES, "output_final_state", "bias"), True) | {"num_householder": 2, "activation": "silu"}


def arguments_for(name, batch=2, dtype="float64", **changes):
    case = small_case(name, DIMS | {"batch": batch}, dtype, **{"softmax_scale": 0.3} | changes)
    return draw(KERNELS[name].spec, case, torch.device("cpu"))


def tokens(arguments, start, end):
    """The arguments for a stretch of the sequence."""
    per_token = {
        key: value.unflatten(1, (SEQ, -1))[:, start:end].flatten(1, 2)
        for key, value in arguments.items()
        if torch.is_tensor(value) and value.dim() > 2 and key not in STATES
    }
    return arguments | per_token


def unrolled(q, transition, key, v):
    """As attention: a token's weight on an earlier one is q^T A ... A c."""
    transition = transition.expand(*key.shape, key.shape[-1])
    output = torch.zeros_like(v)
    for now in range(q.shape[1]):
        reader = q[:, now]
        for then in range(now, -1, -1):
            output[:, now] += (reader * key[:, then]).sum(-1, keepdim=True) * v[:, then]
            reader = torch.einsum("bhi,bhij->bhj", reader, transition[:, then])
    return output


@pytest.mark.parametrize("name", LINEAR_FORMS)
def test_a_recurrence_equals_its_unrolled_sum(name):
    given = arguments_for(name, initial_state=False, output_final_state=False)
    expected = 0.3 * unrolled(given.get("q", given.get("r")), *LINEAR_FORMS[name](**given), given["v"])
    torch.testing.assert_close(KERNELS[name](**given), expected)


@pytest.mark.parametrize("normalize", [False, True])
def test_linear_attn_is_masked_attention_without_a_softmax(normalize):
    given = arguments_for("linear_attn", normalize=normalize, output_final_state=True)
    scores = torch.einsum("bihd,bjhd->bhij", given["q"], given["k"]).tril()
    scores = scores / scores.sum(-1, keepdim=True) if normalize else 0.3 * scores
    state = outer(given["k"], given["v"]).sum(1)
    expected = torch.einsum("bhij,bjhd->bihd", scores, given["v"]), state, given["k"].sum(1) if normalize else None
    torch.testing.assert_close(KERNELS["linear_attn"](**given), expected)


def test_gated_delta_product_is_read_after_each_tokens_last_step():
    given = arguments_for("gated_delta_product", num_householder=3)
    g = F.pad(given["g"][:, :, None], (0, 0, 0, 2)).flatten(1, 2)
    form = LINEAR_FORMS["gated_delta_rule"](given["k"], g, given["beta"])
    expected = 0.3 * unrolled(given["q"].repeat_interleave(3, 1), *form, given["v"])[:, 2::3]
    torch.testing.assert_close(KERNELS["gated_delta_product"](**given), expected)


def test_oja_keeps_the_transpose_of_kdas_state_with_keys_and_values_exchanged():
    given = arguments_for("gated_oja_rule", output_final_state=True)
    q, k, v, gv, beta = (given[key] for key in ("q", "k", "v", "gv", "beta"))
    output, state = KERNELS["gated_oja_rule"](**given)
    expected = KERNELS["kda"](v, v, k, gv, beta, output_final_state=True)[1].mT
    torch.testing.assert_close(state, expected)
    torch.testing.assert_close(output[:, -1], 0.3 * torch.einsum("bhk,bhkv->bhv", q[:, -1], expected))


def test_rwkv6_reads_the_state_before_a_token_and_adds_a_bonus():
    given = arguments_for("rwkv6")
    r, k, v, w, u = (given[key] for key in "rkvwu")
    expected = (r * u * k).sum(-1, keepdim=True) * v
    expected[:, 1:] += unrolled(r[:, 1:], w[:, :-1].exp().diag_embed(), k[:, :-1], v[:, :-1])
    torch.testing.assert_close(KERNELS["rwkv6"](**given), 0.3 * expected)


def test_hgrn_is_a_discounted_sum():
    given = arguments_for("hgrn")
    kept = given["g"].cumsum(1).exp()
    torch.testing.assert_close(KERNELS["hgrn"](**given), kept * (given["x"] / kept).cumsum(1))


@pytest.mark.parametrize("activation", [None, "silu", "swish"])
def test_causal_conv1d_is_torchs_depthwise_convolution(activation):
    given = arguments_for("causal_conv1d", bias=True, activation=activation, output_final_state=True)
    x = given["x"].mT
    y = F.conv1d(x, given["weight"][:, None], given["bias"], padding=2, groups=5)[..., :SEQ].mT
    torch.testing.assert_close(KERNELS["causal_conv1d"](**given), (F.silu(y) if activation else y, x[..., -3:]))


@pytest.mark.parametrize("name", OPS)
def test_prefill_then_single_steps_equal_one_long_call(name):
    given = arguments_for(name, **FULL)
    outputs, carried = [], {}
    for start, end in itertools.pairwise((0, 0, 4, 5, 6, SEQ)):
        output, *states = KERNELS[name](**tokens(given, start, end) | carried)
        outputs.append(output)
        carried = dict(zip(STATES, states, strict=False))
    torch.testing.assert_close((torch.cat(outputs, 1), *states), KERNELS[name](**given))


@pytest.mark.parametrize("name", OPS)
def test_a_packed_call_equals_separate_ones(name):
    edges = [0, 2, 2, SEQ]
    given = arguments_for(name, batch=1, cu_seqlens=True, **FULL) | {"cu_seqlens": torch.tensor(edges).int()}
    apart = []
    for at, (start, end) in enumerate(itertools.pairwise(edges)):
        own = {key: given[key][at : at + 1] for key in STATES if key in given}
        apart.append(KERNELS[name](**tokens(given, start, end) | own | {"cu_seqlens": None}))
    outputs, *states = zip(*apart, strict=True)
    torch.testing.assert_close(KERNELS[name](**given), (torch.cat(outputs, 1), *map(torch.cat, states)))


@pytest.mark.parametrize("name", OPS)
def test_float32_gates_and_states_are_not_rounded_to_the_activations_dtype(name):
    half, single = (arguments_for(name, dtype=dtype, **FULL) for dtype in ("bfloat16", "float32"))
    mixed = half | {key: single[key] for key in ("g", "gv", "w", "beta", "weight", *STATES) if key in single}
    wide = KERNELS[name](**{key: value.float() if torch.is_tensor(value) else value for key, value in mixed.items()})
    states = [state.bfloat16() if name == "causal_conv1d" else state for state in wide[1:]]
    torch.testing.assert_close(KERNELS[name](**mixed), (wide[0].bfloat16(), *states), rtol=0, atol=0)


def test_a_long_call_recomputes_its_way_to_the_same_gradients(monkeypatch):
    given = arguments_for("rwkv6", **FULL)
    leaves = [value.requires_grad_() for value in given.values() if torch.is_tensor(value)]

    def gradients():
        return torch.autograd.grad(sum(each.square().sum() for each in as_outputs(KERNELS["rwkv6"](**given))), leaves)

    expected = gradients()
    monkeypatch.setattr(_scan, "STRETCH", 3)
    torch.testing.assert_close(gradients(), expected)


@pytest.mark.parametrize("name", ["kda", "causal_conv1d"])
@pytest.mark.parametrize(
    ("batch", "edges", "message"),
    [
        (2, [0, SEQ], "'cu_seqlens': expected a batch of 1"),
        (1, [0], "'cu_seqlens': expected at least 2"),
        (1, [0, SEQ + 1], "'cu_seqlens': expected boundaries that rise"),
        (1, [1, SEQ], "'cu_seqlens': expected boundaries that rise"),
        (1, [0, 3, SEQ], "'initial_state': expected one state for each sequence"),
    ],
)
def test_wrong_packing_is_refused(name, batch, edges, message):
    with pytest.raises(ArgumentError, match=message):
        KERNELS[name](**arguments_for(name, batch, **FULL) | {"cu_seqlens": torch.tensor(edges)})


@pytest.mark.parametrize(("layer_idx", "num_layers", "culprit"), [(5, 4, "layer_idx"), (0, 0, "num_layers")])
def test_a_layer_outside_the_model_is_refused(layer_idx, num_layers, culprit):
    with pytest.raises(ArgumentError, match=f"argument '{culprit}'"):
        KERNELS["lightning_attn"](**arguments_for("lightning_attn", layer_idx=layer_idx, num_layers=num_layers))
