"""Which calls of a patched model go through the attention ops, against the unpatched model."""

import itertools

import pytest
import torch
import torch.nn.functional as F
import transformers
from tiny import assert_alike, batch, packed, padded, pair, step

import popcorn
from popcorn.hf.unmasked import REPEATS

pytestmark = pytest.mark.filterwarnings("ignore::popcorn.UnvalidatedWarning")

PACKED = packed((1, 6, 2, 3), (5, 7))
# A cap that bites, on scores that reach it.
CAPPED = {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 4}


def attention_in(call):
    """What the call returns, and the attention ops that it reached."""
    with popcorn.trace(quiet=True) as trace:
        result = call()
    return result, {op for op in trace.choices if op.startswith("attn")}


def trained(models, inputs):
    found, ops = attention_in(lambda: step(models[1], inputs))
    assert_alike(found, step(models[0], inputs))
    return ops


def evaluated(models, inputs, part="logits"):
    with torch.no_grad():
        found, ops = attention_in(lambda: models[1].eval()(**inputs)[part])
        torch.testing.assert_close(found, models[0].eval()(**inputs)[part], atol=1e-4, rtol=1e-4)
    return ops


@pytest.fixture
def no_masks(monkeypatch):
    """From the call on, building a mask fails the test."""
    masks = transformers.masking_utils.ALL_MASK_ATTENTION_FUNCTIONS._global_mapping
    return lambda: [monkeypatch.setitem(masks, name, lambda **_: pytest.fail("a mask")) for name in ("sdpa", "eager")]


@pytest.mark.parametrize(("kind", "changes"), [("gemma2", CAPPED), ("llama", {})])
def test_eager_attention_and_its_soft_cap_need_no_mask(kind, changes, no_masks):
    models = pair(kind, attn_implementation="eager", **changes)
    assert trained(models, padded()) == trained(models, PACKED) == {"attn_varlen"}
    assert "attn" in trained(models, batch())
    assert evaluated(models, batch() | {"attention_mask": torch.ones(2, 7)}) == {"attn"}
    assert evaluated(models, PACKED) == {"attn_varlen"}
    no_masks()
    for inputs, training in [(padded(), True), (PACKED, False), (batch(), True), (batch(), False)]:
        models[1].train(training)(**inputs)


def test_under_sdpa_a_soft_cap_is_ignored_or_refused_as_the_release_does():
    models = pair("gemma2", **CAPPED)
    for model in models:
        model.config._attn_implementation = "sdpa"
    try:
        models[0](**batch())
    except ValueError:
        with pytest.raises(ValueError, match="softcap"):
            models[1](**padded())
    else:
        assert trained(models, padded()) == {"attn_varlen"}


def test_dropout_is_applied_in_training_only_and_a_checkpoint_draws_the_same():
    models = pair("mistral", attention_dropout=0.5)
    assert evaluated(models, batch()) == {"attn"}
    model = models[1].train()

    def seeded(seed):
        torch.manual_seed(seed)
        return step(model, padded())

    found, ops = attention_in(lambda: seeded(0))
    assert ops == {"attn_varlen"} and found["loss"] != seeded(1)["loss"]
    model.gradient_checkpointing_enable()
    assert_alike(seeded(0), found)


@pytest.mark.parametrize("kind", ["mistral", "gemma3_text"])
@pytest.mark.parametrize("trimmed", [False, True])
def test_prefill_in_two_parts_and_then_decoding(kind, trimmed, no_masks):
    (stock, patched), ids = pair(kind), batch(2, 12)["input_ids"]
    expected = stock.eval()(ids).logits
    cache = transformers.DynamicCache(config=patched.config if trimmed else None)
    no_masks()
    for start, end in itertools.pairwise([0, 5, 10, 11, 12]):
        found, ops = attention_in(lambda part=ids[:, start:end]: patched.eval()(part, past_key_values=cache).logits)
        torch.testing.assert_close(found, expected[:, start:end], atol=1e-4, rtol=1e-4)
        assert ops == {"attn"}


def test_what_no_kernel_can_express_goes_to_the_models_own_attention():
    models, ids = pair("mistral", attn_implementation="eager"), batch()["input_ids"]
    assert not evaluated(models, padded(left=True))
    assert not evaluated(models, batch() | {"attention_mask": torch.zeros(2, 1, 7, 7)})
    assert not evaluated(models, batch() | {"is_causal": False})
    assert not evaluated(models, batch() | {"output_attentions": True}, "attentions")
    static = transformers.StaticCache(config=models[1].config, max_cache_len=9)
    assert not attention_in(lambda: models[1](ids, past_key_values=static))[1]
    assert evaluated(models, batch()) == {"attn"}
    weights = []
    models[1].model.layers[1].self_attn.register_forward_hook(lambda module, args, y: weights.append(y[1].shape))
    assert not evaluated(models, batch()) and weights == [(2, 4, 7, 7)]


def test_a_replaced_torch_function_is_still_called(monkeypatch):
    models, own = pair(), F.scaled_dot_product_attention
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda *args, **kwargs: -own(*args, **kwargs))
    assert not trained(models, padded()) and not evaluated(models, batch())


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_the_switch(implementation):
    kinds = ["sliding_attention", "full_attention"]
    models = pair("gemma3_text", attn_implementation=implementation, layer_types=kinds)
    assert set(popcorn.patch(models[1], attn=False).left["attn"].values()) == {"switched off"}
    assert trained(models, batch()) == {"attn_varlen"} and not evaluated(models, batch())
    popcorn.patch(models[1], attn_varlen=False, causal_mask=False)
    assert evaluated(models, batch()) == {"attn"} and not evaluated(models, PACKED)


def test_only_a_shape_that_keeps_coming_may_reach_cudnn():
    model, cudnn = pair()[1].bfloat16().requires_grad_(False), popcorn.KERNELS["attn"].definition.named("cudnn")

    def is_offered(length, **extra):
        with popcorn.trace(quiet=True) as trace:
            model.model(batch(1, length)["input_ids"], **extra)
        (case,) = (item.case for item in trace.cases if item.op == "attn")
        return not cudnn.limit_refusals(case)

    assert [is_offered(length) for length in (5, 6, 7, 6, 5)] == [True, False, False, False, True]
    assert [is_offered(6) for _ in range(REPEATS)][-2:] == [False, True]
    cache = transformers.DynamicCache()
    assert [is_offered(5, past_key_values=cache) for _ in range(2)] == [True, False]


@pytest.fixture
def flash_models(monkeypatch):
    """transformers' own flash attention function, with the library's two kernels written out."""

    def dense(q, k, v, causal=False, softmax_scale=None, window_size=None):
        return popcorn.kernels.attn.reference(q, k, v, causal, softmax_scale, window_size and window_size[0] + 1)

    def varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, causal, softmax_scale, window_size=None, **longest):
        pieces = zip(*(each[None].split(cu_seqlens_q.diff().tolist(), 1) for each in (q, k, v)), strict=True)
        return torch.cat([dense(*piece, causal, softmax_scale, window_size)[0] for piece in pieces])

    utils = transformers.modeling_flash_attention_utils
    kernels = (dense, varlen, None) if hasattr(utils, "_flash_with_kvcache_fn") else (dense, varlen)
    monkeypatch.setattr(utils, "_lazy_imports", lambda *_, **__: (*kernels, utils._pad_input, utils._unpad_input))
    # What says that nothing is loaded yet varies between releases.
    for name in {"_loaded_implementation", "_flash_fn"} & vars(utils).keys():
        monkeypatch.setattr(utils, name, None)
    models = pair("mistral")
    for model in models:
        model.config._attn_implementation = "flash_attention_2"
    return models


def test_cu_seq_lens_mark_documents_under_flash_attention(flash_models):
    edges = torch.tensor([0, 5, 5, 12, 15, 24], dtype=torch.int32)
    bounds = {"cu_seq_lens_q": edges, "cu_seq_lens_k": edges.clone(), "max_length_q": 9, "max_length_k": 9}
    assert trained(flash_models, batch(2, 12) | bounds) == trained(flash_models, padded()) == {"attn_varlen"}
    # It reads positions in its own way, and needs no mask for them.
    for inputs in (PACKED, packed((3, 9)), batch(2, 12) | bounds | {"attention_mask": torch.ones(2, 12)}):
        assert not trained(flash_models, inputs)
