"""The attention references, against definitions that take one query at a time."""

import itertools

import pytest
import torch
from judging import small_case, verdict_on

from popcorn import KERNELS, ArgumentError
from popcorn.declare.plan import plan
from popcorn.declare.samples import draw
from popcorn.kernels.attention import _scores

pytestmark = pytest.mark.filterwarnings("ignore::popcorn.UnvalidatedWarning")
attn, attn_varlen = KERNELS["attn"], KERNELS["attn_varlen"]
HEADS = {"batch": 2, "seq": 11, "q_heads": 4, "kv_heads": 2, "head_dim": 8}
SCALE = 0.3


@pytest.fixture(params=["whole", "in blocks"])
def blocks(request, monkeypatch):
    if request.param == "in blocks":
        monkeypatch.setattr(_scores, "BLOCK_ELEMENTS", 30)


def inputs(name, dims=HEADS, dtype="float64", **changes):
    given = draw(KERNELS[name].spec, small_case(name, dims, dtype, **changes), torch.device("cpu"))
    return {key: x.requires_grad_(x.is_floating_point()) if torch.is_tensor(x) else x for key, x in given.items()}


def assert_same(got, expected, given, tolerance=1e-9):
    """In value, and in the gradient of every input."""
    leaves = [x for x in given.values() if torch.is_tensor(x) and x.requires_grad]
    upstream = torch.randn(got.shape, generator=torch.Generator().manual_seed(0), dtype=got.dtype)
    both = [[y, *torch.autograd.grad(y, leaves, upstream, materialize_grads=True)] for y in (got, expected)]
    torch.testing.assert_close(*both, rtol=tolerance, atol=tolerance)


def ungrouped(given, *names):
    heads = given["q"].shape[2]
    return [given[name].repeat_interleave(heads // given[name].shape[2], 2) for name in names]


def dots(query, keys):
    """[batch, keys, heads]."""
    return (query[:, None] * keys).sum(-1)


def mixed(scores, values):
    return (scores.softmax(1)[..., None] * values).sum(1)


def each_query(q, row):
    return torch.stack([row(i) for i in range(q.shape[1])], 1)


def plain_attention(given):
    q, k, v = ungrouped(given, *"qkv")
    window, cap = given["window_size"] or 99, given["softcap"]

    def row(i):
        own = i + k.shape[1] - q.shape[1]
        seen = [j for j in range(k.shape[1]) if own - window < j < own + (1 if given["causal"] else window)]
        scores = dots(q[:, i], k[:, seen]) * (given["softmax_scale"] or q.shape[3] ** -0.5)
        scores, values = cap * (scores / cap).tanh() if cap else scores, v[:, seen]
        if given["sinks"] is None:
            return mixed(scores, values)
        sink = given["sinks"].expand(len(q), 1, -1)
        return mixed(torch.cat((scores, sink), 1), torch.cat((values, 0 * q[:, :1]), 1))

    return each_query(q, row)


@pytest.mark.parametrize(
    ("dtype", "softcap", "sinks"), [("float32", None, False), ("float64", 1.5, False), ("float64", 1.5, True)]
)
@pytest.mark.parametrize(("seq", "kv_seq"), [(7, 7), (1, 9), (4, 9), (9, 4), (3, 1), (3, 0)])
def test_attn_aligns_its_masks_to_the_end(seq, kv_seq, dtype, softcap, sinks, blocks):
    for causal, window in itertools.product((False, True), (None, 1, 3, 8)):
        options = {"causal": causal, "window_size": window, "softcap": softcap, "softmax_scale": window and SCALE}
        given = inputs("attn", HEADS | {"seq": seq, "kv_seq": kv_seq}, dtype, sinks=sinks, **options)
        assert_same(attn(**given), plain_attention(given), given, 1e-5)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("seq", "window"), [(256, None), (1, None), (100, None), (256, 9)])
def test_attn_keeps_no_scores_where_torch_has_a_kernel(seq, window, dtype):
    given = inputs("attn", HEADS | {"seq": seq, "kv_seq": 256}, dtype, causal=True, window_size=window)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape) or x, lambda x: x):
        attn(**given)
    assert saved and (2, 4, seq, 256) not in saved


def test_attn_follows_autocast_as_torchs_attention_does():
    given = inputs("attn", HEADS | {"kv_seq": 11}, "float32", causal=True)
    given["v"] = given["v"].bfloat16()
    with torch.autocast("cpu"):
        heads_first = [given[name].transpose(1, 2) for name in "qkv"]
        expected = torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True)
        torch.testing.assert_close(attn(**given), expected.transpose(1, 2))


def test_a_check_at_equal_lengths_rejects_a_kernel_that_would_decode_wrongly():
    @attn.register("aligned-to-the-start")
    def _(q, k, v, causal, softmax_scale, window_size, softcap):
        return attn.reference(q, k[:, : q.shape[1]], v[:, : q.shape[1]], causal, softmax_scale, window_size, softcap)

    case = small_case("attn", HEADS | {"kv_seq": 11}, grad=False, causal=True)
    assert verdict_on("attn", "aligned-to-the-start", case, torch.device("cpu")).status == "pass"
    verdict = verdict_on("attn", "aligned-to-the-start", case, torch.device("cpu"), thorough=True)
    assert verdict.status == "fail" and verdict.reason.startswith("one query against a cache")


def test_both_decoding_and_causal_training_are_timed():
    timed = [item.case for item in plan(attn.spec, "cuda") if item.timed and item.case.options["causal"]]
    assert any(case.dims["seq"] == 1 and case.dims["kv_seq"] >= 4096 and not case.grad for case in timed)
    assert any(case.dims["seq"] == case.dims["kv_seq"] >= 4096 and case.grad for case in timed)


@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window_size": 2, "softcap": 1.5, "sinks": True}])
def test_attn_varlen_is_attention_within_each_sequence(options):
    edges = [0, 0, 4, 4, 5, 11, 11]
    given = inputs("attn_varlen", HEADS | {"total": 11}, **options) | {"cu_seqlens": torch.tensor(edges).int()}
    filled = [(start, end) for start, end in itertools.pairwise(edges) if start < end]
    pieces = [plain_attention(given | {name: given[name][None, a:b] for name in "qkv"})[0] for a, b in filled]
    assert_same(attn_varlen(**given), torch.cat(pieces), given)


def test_forgetting_attn(blocks):
    given = inputs("forgetting_attn", softmax_scale=SCALE)
    q, k, v, g = ungrouped(given, *"qkvg")

    def row(i):
        faded = torch.stack([g[:, j + 1 : i + 1].sum(1) for j in range(i + 1)], 1)
        return mixed(dots(q[:, i], k[:, : i + 1]) * SCALE + faded, v[:, : i + 1])

    assert_same(KERNELS["forgetting_attn"](**given), each_query(q, row), given)


@pytest.mark.parametrize(("seq", "strength"), [(11, 1), (70, 1000)])
def test_wall_attn_decays_its_keys_token_by_token(seq, strength):
    changes = {"g_scalar": True, "sink_bias": True, "window_size": seq - 3, "softmax_scale": SCALE}
    given = inputs("wall_attn", HEADS | {"seq": seq}, **changes)
    given["g"] = (given["g"].detach() * strength).requires_grad_()
    q, k, v, g, g_scalar = ungrouped(given, *"qkvg", "g_scalar")
    keys, faded, rows = k[:, :0], g_scalar[:, :0], []
    for i in range(seq):
        keys = torch.cat((keys * g[:, i, None].exp(), k[:, i, None]), 1)
        faded = torch.cat((faded + g_scalar[:, i, None], 0 * g_scalar[:, :1]), 1)
        scores, values = (dots(q[:, i], keys) * SCALE + faded)[:, 3 - seq :], v[:, : i + 1][:, 3 - seq :]
        sink = given["sink_bias"].expand(2, 1, -1)
        rows.append(mixed(torch.cat((scores, sink), 1), torch.cat((values, 0 * v[:, :1]), 1)))
    assert_same(KERNELS["wall_attn"](**given), torch.stack(rows, 1), given)


def test_path_attn_reflects_its_keys_token_by_token(blocks):
    given = inputs("path_attn", g=True, softmax_scale=SCALE)
    q, k, v, w, beta, g = ungrouped(given, *"qkvw", "beta", "g")
    keys, rows = k[:, :0], []
    for i in range(q.shape[1]):
        reflected = keys - (beta[:, i, None] * dots(w[:, i], keys))[..., None] * w[:, i, None]
        keys = torch.cat((reflected, k[:, i, None]), 1)
        faded = torch.stack([g[:, j + 1 : i + 1].sum(1) for j in range(i + 1)], 1)
        rows.append(mixed((dots(q[:, i], keys) + faded) * SCALE, v[:, : i + 1]))
    assert_same(KERNELS["path_attn"](**given), torch.stack(rows, 1), given)


@pytest.mark.parametrize("has_beta", [False, True])
def test_deltaformer_corrects_its_values_token_by_token(has_beta, blocks):
    given = inputs("deltaformer", {"batch": 2, "seq": 11, "heads": 3, "head_dim": 4}, beta=has_beta)
    q, k, v, beta = given.values()
    u, rows = v[:, :0], []
    for i in range(q.shape[1]):
        scores = dots(q[:, i], k[:, : i + 1]) / 2
        recalled = mixed(scores[:, :i], u) * (beta[:, i, :, None] if has_beta else 1)
        u = torch.cat((u, (v[:, i] - recalled)[:, None]), 1)
        rows.append(mixed(scores, u))
    assert_same(KERNELS["deltaformer"](**given), torch.stack(rows, 1), given)


def test_nsa_compression_sees_finished_blocks():
    dims = HEADS | {"key_dim": 8, "value_dim": 5}
    given = inputs("nsa_compression", dims, block_size=3, softmax_scale=SCALE)
    q, k, v = ungrouped(given, *"qkv")
    scores = [dots(q[:, i], k[:, : (i + 1) // 3]) * SCALE for i in range(11)]
    output, logsumexp = KERNELS["nsa_compression"](**given)
    assert_same(output, each_query(q, lambda i: mixed(scores[i], v[:, : (i + 1) // 3])), given)
    torch.testing.assert_close(logsumexp, each_query(q, lambda i: scores[i].logsumexp(1).nan_to_num(neginf=0)))
    assert not logsumexp.requires_grad


@pytest.mark.parametrize("window", [0, 4])
def test_nsa_reads_the_blocks_that_its_group_weighs_most(window, blocks):
    changes = {"block_count": 4, "block_size": 2, "window_size": window, "softmax_scale": SCALE}
    given = inputs("nsa", HEADS | {"batch": 1, "seq": 17, "kv_heads": 1}, **changes)
    q, k, v = ungrouped(given, *"qkv")
    k_means, v_means = (x[:, :16].unflatten(1, (8, 2)).mean(2) for x in (k, v))

    def row(i):
        scores, own = dots(q[:, i], k) * SCALE, i // 2
        coarse = dots(q[:, i], k_means[:, : (i + 1) // 2]) * SCALE
        weights = coarse.softmax(1).sum(2)[0].tolist()
        chosen = {0, own - 1, own, max(range(1, own - 1), key=weights.__getitem__, default=0)}
        read, near = [j for j in range(i + 1) if j // 2 in chosen], list(range(max(0, i + 1 - window), i + 1))
        branches = {
            "g_cmp": mixed(coarse, v_means[:, : (i + 1) // 2]),
            "g_slc": mixed(scores[:, read], v[:, read]),
            "g_swa": mixed(scores[:, near], v[:, near]),
        }
        return sum(given[gate][:, i, :, None] * output for gate, output in branches.items())

    assert_same(KERNELS["nsa"](**given), each_query(q, row), given)


@pytest.mark.parametrize("empty", ["batch", "seq"])
@pytest.mark.parametrize("name", ["attn", "forgetting_attn", "wall_attn", "path_attn", "deltaformer", "nsa"])
def test_empty_inputs_give_an_empty_result(name, empty):
    given = inputs(name, HEADS | {"kv_seq": 5, "heads": 2, empty: 0}, "bfloat16")
    output = KERNELS[name](**given)
    assert (output.shape, output.dtype, output.requires_grad) == (given["q"].shape, torch.bfloat16, True)


@pytest.mark.parametrize(
    ("name", "argument", "value"),
    [
        ("attn", "window_size", 0),
        ("attn", "softcap", 0.0),
        ("attn", "softmax_scale", -1.0),
        ("attn_varlen", "cu_seqlens", torch.tensor([0, 7, 3, 11]).int()),
        ("attn_varlen", "cu_seqlens", torch.tensor([0, 10]).int()),
        ("nsa", "block_count", 2),
    ],
)
def test_a_wrong_call_names_its_argument(name, argument, value):
    with pytest.raises(ArgumentError, match=f"argument '{argument}'"):
        KERNELS[name](**inputs(name, HEADS | {"kv_seq": 5, "total": 11}) | {argument: value})


def test_the_key_heads_must_divide_the_query_heads():
    q, k = torch.ones(1, 2, 4, 8), torch.ones(1, 2, 3, 8)
    with pytest.raises(ArgumentError, match="kv_heads that divides q_heads"):
        attn(q, k, k)


@pytest.mark.parametrize("seq", [1, 11])
def test_torchs_kernel_gets_every_incoming_gradient_in_one_layout(seq, monkeypatch):
    fused, strides = torch.nn.functional.scaled_dot_product_attention, []

    def watched(*args, **kwargs):
        output = fused(*args, **kwargs)
        # It runs once the node's own work is done, so it sees what that work was given.
        output.grad_fn.register_hook(lambda _, incoming: strides.append(incoming[0].stride()))
        return output

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watched)
    given = inputs("attn", HEADS | {"seq": seq, "kv_seq": 11}, "float32")
    shape = given["q"].shape
    for upstream in (torch.ones(shape), torch.ones(()).expand(shape), torch.ones(*shape[:3], 16)[..., :8]):
        attn.reference(**given).backward(upstream)
    assert len(strides) == 3 and len(set(strides)) == 1


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize("causal", [False, True])
def test_the_reference_survives_every_hazard_on_torchs_gpu_kernels(causal):
    case = small_case("attn", tokens=300, causal=causal)
    verdict = verdict_on("attn", "torch", case, torch.device("cuda", 0), thorough=True)
    assert verdict.status == "pass", verdict.reason
