"""The mixers of hybrid models on ops, against the unpatched model."""

import collections
import contextlib
import copy
import functools
import inspect
import io
import sys

import pytest
import torch
import transformers
from tiny import SHAPE, batch, packed, padded
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import popcorn
from popcorn.hf.documents import DOCUMENTS, Documents
from popcorn.hf.mixers import mixer_forward, mixer_variant
from popcorn.hf.swap import swap

pytestmark = pytest.mark.filterwarnings("ignore::popcorn.UnvalidatedWarning")
slow = functools.partial(pytest.param, marks=pytest.mark.slow)
close = functools.partial(assert_close, rtol=2e-4, atol=2e-4)
CPU = torch.device("cpu")
DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_n_groups": 2, "mamba_d_state": 8, "mamba_chunk_size": 4}
CONFIGS = {
    "qwen3_5_text": DELTA | {"head_dim": 16},
    "qwen3_next": DELTA | EXPERTS | {"head_dim": 16},
    "olmo_hybrid": DELTA,
    "mamba2": {"num_heads": 8, "head_dim": 8, "n_groups": 2, "state_size": 8, "chunk_size": 4},
    "bamba": MAMBA | {"attn_layer_indices": [1]},
    "granitemoehybrid": MAMBA | {"layer_types": ["mamba", "attention"], "shared_intermediate_size": 8},
    "falcon_h1": MAMBA | {"mamba_d_ssm": 64, "head_dim": 8},
    "nemotron_h": {
        "layers_block_type": ["mamba", "attention"],
        **{"mamba_num_heads": 8, "mamba_head_dim": 8, "n_groups": 2, "ssm_state_size": 8, "chunk_size": 4},
    },
    "zamba2": {"layers_block_type": ["mamba", "hybrid"], "n_mamba_heads": 8, "mamba_d_state": 8, "chunk_size": 4},
    "kimi_linear": {"layer_types": ["linear_attention", "full_attention"], "mlp_layer_types": ["dense"] * 2}
    | {"linear_num_heads": 2, "linear_head_dim": 8, "num_key_value_heads": 4, "kv_lora_rank": 8},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "mamba": {},
}
QUICK = ["qwen3_5_text", "bamba"]
KINDS = [*QUICK, *(slow(kind) for kind in CONFIGS if kind not in (*QUICK, "mamba"))]
OPS = ("causal_conv1d", "gated_delta_rule", "kda", "mamba2_scan")


def build(kind, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SHAPE | CONFIGS[kind] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            # A state must outlast a few tokens to be seen.
            parameter.normal_(-1, 0.5) if name.endswith(("A_log", "dt_bias")) else parameter.normal_(0, 0.3)
    return model.train()


def mixers(model):
    return [module for module in model.modules() if mixer_variant(module) is not None]


def on_ops(model):
    """A patched copy, its first mixer, and the ops that it reaches."""
    patched = copy.deepcopy(model)
    found = {module: mixer_variant(module) for module in mixers(patched)}
    for module, variant in found.items():
        assert isinstance(variant, tuple), variant
        swap(module, type(module), mixer_forward, *variant)
    return patched, next(iter(found)), set(variant[0])


@pytest.fixture(params=["kernels", "no kernels"])
def called(request):
    """The references stand for admitted kernels. It counts their calls, and is None where nothing is admitted."""
    if request.param == "no kernels":
        with contextlib.ExitStack() as stack:
            for name in OPS:
                stack.enter_context(popcorn.KERNELS[name]["torch"])
            yield None
        return
    counts = collections.Counter()

    def counting(op):
        @functools.wraps(op.reference)
        def run(*arguments):
            counts[op.name] += 1
            return op.reference(*arguments)

        return run

    with contextlib.ExitStack() as stack:
        for op in (popcorn.KERNELS[name] for name in OPS):
            op.register("counted")(counting(op))
            stack.enter_context(op["counted"])
        yield counts


def step(model, inputs):
    loss = model(**inputs, use_cache=False).loss
    return loss, torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)


@pytest.mark.parametrize("kind", KINDS)
def test_training_on_a_padded_batch(kind, called):
    stock = build(kind)
    patched, _, ops = on_ops(stock)
    close(step(patched, padded()), step(stock, padded()))
    assert called is None or set(called) == ops


@pytest.mark.parametrize("kind", KINDS)
def test_prefill_and_decoding(kind, called):
    stock, prompt = build(kind).eval(), padded((6, 3), left=True)
    patched, _, ops = on_ops(stock)
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    found, expected = (
        model.generate(prompt["input_ids"], attention_mask=prompt["attention_mask"], **options).logits
        for model in (patched, stock)
    )
    close(found, expected)
    assert called is None or (set(called) == ops and min(called.values()) >= 3)


@pytest.mark.parametrize("kind", [each for each in KINDS if getattr(each, "values", ()) != ("zamba2",)])
def test_a_whole_patched_model_reaches_the_ops_with_every_batch(kind):
    stock = build(kind)
    patched, ops = copy.deepcopy(stock), on_ops(stock)[2]
    attends = "attn" in popcorn.patch(patched).replaced
    assert attends == (kind != "mamba2")
    by_positions = packed((4, 1, 3))
    del by_positions["use_cache"]
    for inputs in (padded(), by_positions):
        with popcorn.trace(quiet=True) as trace:
            close(step(patched, inputs), step(stock, inputs))
        assert set(trace.choices) >= ops | ({"attn_varlen"} if attends else set())
    if kind != "mamba2":
        # As transformers' flattening collator marks them.
        ids, collated = by_positions["input_ids"], marks("cu_seq_lens_q", [4, 1, 3], 1)
        alone = torch.cat([stock(each, use_cache=False).logits for each in ids.split([4, 1, 3], 1)], 1)
        close(patched(**by_positions, **collated, use_cache=False, skip_logits=False).logits, alone)
    options = {"max_new_tokens": 2, "min_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    with popcorn.trace(quiet=True) as trace:
        close(*(model.eval().generate(batch()["input_ids"], **options).logits for model in (patched, stock)))
    assert set(trace.choices) >= ops
    # On whole rows, latent attention stays with SDPA, which needs no padding of its narrower values.
    assert ("attn" in trace.choices) == (attends and kind != "kimi_linear")


def marks(how, lengths, rows):
    if how == "cu_seq_lens_q":
        return {how: torch.tensor([0, *lengths]).cumsum(0).int()}
    if how == "seq_idx":
        return {how: torch.repeat_interleave(torch.tensor(lengths)).view(rows, -1).int()}
    return {DOCUMENTS: Documents(lengths, CPU)}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("how", "lengths", "rows"),
    [
        ("flat", [5, 1, 3], 1),
        ("cu_seq_lens_q", [66, 2, 3, 65], 2),
        ("cu_seq_lens_q", [2, 0, 4], 1),
        ("seq_idx", [2, 3, 5], 2),
    ],
)
def test_documents_stay_apart(kind, how, lengths, rows, called):
    model = build(kind)
    stock, patched = mixers(model)[0], on_ops(model)[1]
    x = torch.randn(1, sum(lengths), SHAPE["hidden_size"], requires_grad=True)
    found = patched(x.view(rows, -1, x.shape[2]), **marks(how, lengths, rows)).view_as(x)
    expected = torch.cat([stock(each) for each in x.split(lengths, 1) if each.numel()], 1)
    upstream = torch.randn_like(x)
    close(found, expected)
    close(
        torch.autograd.grad(found, [x, *patched.parameters()], upstream),
        torch.autograd.grad(expected, [x, *stock.parameters()], upstream),
    )


def test_padding_past_the_last_boundary_changes_no_document(called):
    patched, x = on_ops(build("bamba"))[1], torch.randn(1, 8, 32)
    found, expected = (patched(each, **marks("cu_seq_lens_q", [2, 3], 1)) for each in (x, x[:, :5]))
    close(found[:, :5], expected)
    assert found.isfinite().all()


@pytest.mark.parametrize("kind", QUICK)
def test_a_cache_goes_on_from_the_last_document_and_takes_no_more_packed_ones(kind, called):
    model = build(kind).eval()
    stock, patched = mixers(model)[0], on_ops(model)[1]
    x, ours, theirs = torch.randn(1, 11, 32), *(transformers.DynamicCache(config=model.config) for _ in range(2))
    with torch.no_grad():
        patched(x[:, :8], ours, **marks("cu_seq_lens_q", [3, 5], 1))
        stock(x[:, 3:8], theirs)
        close(patched(x[:, 8:], ours), stock(x[:, 8:], theirs))
        with pytest.raises(popcorn.ArgumentError, match="packed documents cannot continue from a cache"):
            patched(x[:, :8], ours, **marks("cu_seq_lens_q", [3, 5], 1))


@pytest.mark.slow
@pytest.mark.parametrize("kind", QUICK)
def test_on_the_triton_kernels(kind):
    stock = build(kind, **{"linear_value_head_dim": 16} if kind != "bamba" else {}).bfloat16()
    patched, _, ops = on_ops(stock)
    with contextlib.ExitStack() as stack:
        for name in ops:
            stack.enter_context(popcorn.KERNELS[name]["popcorn:triton"])
        found = step(patched, padded())
    expected = step(stock.float(), padded())
    assert_close(found[0], expected[0], rtol=0.02, atol=0)
    ours, theirs = (torch.cat([each.flatten().float() for each in gradients]) for _, gradients in (found, expected))
    assert (ours - theirs).norm() < 0.05 * theirs.norm()


class Copies(TorchDispatchMode):
    """Records what moves a tensor as large as the convolution's."""

    def __init__(self, elements):
        super().__init__()
        self.elements, self.seen = elements, []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result, name = function(*args, **kwargs or {}), function.overloadpacket.__name__
        if name in ("cat", "clone", "copy_", "slice_backward", "index_select") and result.numel() >= self.elements:
            self.seen.append(name)
        return result


def test_a_gated_delta_net_copies_nothing_around_its_kernels():
    patched, given = on_ops(build("qwen3_5_text"))[1], {}
    convolution, rule = (popcorn.KERNELS[name] for name in ("causal_conv1d", "gated_delta_rule"))

    @convolution.register("idle")
    def convolve(x, weight, bias, activation, initial_state, output_final_state, cu_seqlens):
        given["x"] = x
        return x * 2

    @rule.register("idle")
    def recur(q, k, v, g, beta, softmax_scale, initial_state, output_final_state, cu_seqlens, normalize_qk):
        given["q"] = q
        return v * (q + k).sum((2, 3), keepdim=True)

    with convolution["idle"], rule["idle"], Copies(2 * 9 * 32) as copies:
        patched(torch.randn(2, 9, 32)).sum().backward(retain_graph=True)
    assert given["x"].is_contiguous() and given["q"].shape[2] == DELTA["linear_num_key_heads"]
    # The gradients of the queries, keys and values are joined once.
    assert copies.seen == ["cat"]


def test_what_is_no_mixer_and_a_recurrence_with_no_op():
    model = build("mamba")
    assert [mixer_variant(each) for each in mixers(model)] == ["it also mixes tokens in a way that no op does"] * 2
    assert mixer_variant(model) is mixer_variant(torch.nn.Conv1d(2, 2, 2)) is None


@pytest.mark.parametrize(
    ("kind", "name", "change"),
    [
        ("qwen3_5_text", "causal_conv1d_fn", lambda f, x, *a, **k: f(x.flip(2), *a, **k).flip(2)),
        ("qwen3_5_text", "torch_recurrent_gated_delta_rule", lambda f, q, *a, **k: f(q * 1.5, *a, **k)),
        ("bamba", "mamba2_chunk_scan", lambda f, *a, dt_limit=None, **k: f(*a, **k)),
        ("bamba", "mamba2_selective_state_update", lambda f, state, *a, **k: f(state.clone(), *a, **k)),
    ],
)
def test_a_function_that_computes_something_else_under_the_name(kind, name, change, monkeypatch):
    mixer = mixers(build(kind))[0]
    file = sys.modules[type(mixer).__module__]
    real = getattr(file, name)

    def changed(*args, **kwargs):
        return change(real, *args, **kwargs)

    changed.__signature__ = inspect.signature(getattr(real, "forward", real))
    monkeypatch.setattr(file, name, changed)
    assert mixer_variant(mixer) == f"its {name} computes something that no op does"


def test_probing_takes_a_meta_model_and_leaves_the_random_state_alone():
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(build("bamba", mamba_d_conv=3).config)
    before = torch.get_rng_state()
    assert mixer_variant(model.model.layers[0].mamba) == (("causal_conv1d", "mamba2_scan"), False)
    assert torch.equal(before, torch.get_rng_state())


def test_a_patched_mixer_pickles():
    patched, buffer, x = on_ops(build("qwen3_5_text"))[1], io.BytesIO(), torch.randn(1, 4, 32)
    torch.save(patched, buffer)
    loaded, documents = torch.load(io.BytesIO(buffer.getvalue()), weights_only=False), marks("flat", [1, 3], 1)
    close(loaded(x, **documents), patched(x, **documents))


@pytest.mark.slow
@pytest.mark.parametrize("kind", QUICK)
def test_a_patched_mixer_compiles_whole(kind):
    patched, x = on_ops(build(kind))[1], torch.randn(2, 5, 32)
    close(torch.compile(patched, backend="aot_eager", fullgraph=True)(x), patched(x))


@pytest.mark.parametrize("kind", QUICK)
def test_under_autocast(kind, called):
    stock = build(kind)
    with torch.autocast("cpu"):
        found, expected = (model(**batch(), use_cache=False).loss for model in (on_ops(stock)[0], stock))
    assert_close(found, expected, rtol=0.02, atol=0)
