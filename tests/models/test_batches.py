"""Padded, packed and windowed training batches, against the unpatched model."""

import copy
import pickle

import pytest
import torch
import transformers
from tiny import CONFIGS, assert_alike, batch, build, forced, packed, padded, pair, step

import popcorn
from popcorn.backends.popcorn import glu, loss_kernels, norm_kernels, rotary_kernels
from popcorn.backends.popcorn.launch import Kernel
from popcorn.hf.transfer import Readback

pytestmark = pytest.mark.filterwarnings("ignore::popcorn.UnvalidatedWarning")

PACKED = packed((1, 6, 2, 3), (5, 7))
WINDOWED = ("mistral", "gemma2", "gemma3_text")


def compared(stock, patched, inputs):
    """The rows that the layers computed, those that the head did, and whether attention went by documents."""
    with popcorn.trace(quiet=True) as trace:
        found = step(patched, inputs)
    assert_alike(found, step(stock, inputs))
    rows = {item.op: item.case.dims.get("...") for item in trace.cases}
    in_layers = next(rows[name] for name in ("swiglu", "geglu", "lora_mlp") if name in rows)
    return in_layers, rows.get("linear_cross_entropy"), "attn_varlen" in rows


def labelled(inputs):
    return int((inputs["labels"][:, 1:] != -100).sum())


def changed(inputs, name, place, value):
    tensor = inputs[name].clone()
    tensor[place] = value
    return inputs | {name: tensor}


@pytest.mark.parametrize("kind", CONFIGS)
def test_padding_documents_and_windows(kind):
    models = [build(kind, attn_logit_softcapping=None) for _ in range(2)]
    for model in models:
        # Some releases do not choose it for Gemma 2.
        model.config._attn_implementation = "sdpa"
    popcorn.patch(models[1])
    assert compared(*models, padded()) == (18, 12, True)
    assert compared(*models, padded((9, 0, 1, 6), left=True)) == (16, 11, True)
    assert compared(*models, PACKED) == (24, labelled(PACKED), True)
    assert compared(*models, batch()) == (14, labelled(batch()), kind in WINDOWED)


@pytest.mark.parametrize("kind", ["qwen2", "qwen3", "phi3"])
def test_a_window_that_is_optional(kind):
    window = {"sliding_window": 3} | ({} if kind == "phi3" else {"use_sliding_window": True, "max_window_layers": 1})
    models = pair(kind, **window)
    assert all(compared(*models, inputs)[2] for inputs in (padded(), PACKED, batch()))


@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
def test_positions_mark_documents_only_where_transformers_says_so(kind):
    models, positions, ones = pair(kind), PACKED["position_ids"], torch.ones(2, 12, dtype=torch.long)
    edges = torch.tensor([0, 4, 24], dtype=torch.int32)
    bounds = {"cu_seq_lens_q": edges, "cu_seq_lens_k": edges, "max_length_q": 20, "max_length_k": 20}
    for extra, has_documents in [
        ({"position_ids": positions[:1]}, True),
        ({"position_ids": torch.arange(12)[None] * 3 // 2 + 5}, True),
        (bounds, True),
        (bounds | {"position_ids": None}, False),
        ({"position_ids": torch.arange(12)[None] + 5}, False),
        ({"attention_mask": ones}, False),
        ({"attention_mask": ones, "position_ids": None}, False),
    ]:
        assert compared(*models, PACKED | extra)[2] == (has_documents or kind in WINDOWED), extra
    # Whether a model's masks see its new cache, and so no documents, varies. Its own masks decide.
    assert not compared(*models, PACKED | {"use_cache": None})[2]
    assert compared(*models, padded() | {"position_ids": positions[:1, :9], "use_cache": False})[0] == 18


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_with_two_batches_before_one_backward(reentrant):
    def gradients(model):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        batches = (padded(), PACKED | {"use_cache": None})
        sum(model(**each, num_items_in_batch=30).loss for each in batches).backward()
        return {name: p.grad for name, p in model.named_parameters()}

    stock, patched = pair("gemma3_text")
    with popcorn.trace(quiet=True) as trace:
        assert_alike(gradients(patched), gradients(stock))
    assert trace.choices["attn_varlen"].total() >= 4


def test_other_ways_to_give_tokens_masks_and_labels():
    models, inputs = pair("mistral"), padded()
    for extra in [
        {"input_ids": None, "inputs_embeds": torch.randn(3, 9, 32)},
        {"attention_mask": inputs["attention_mask"].float()},
        {"shift_labels": inputs["labels"]},
        {"labels": inputs["labels"].clamp_min(0), "ignore_index": 0},
        # The last real token predicts a pad.
        changed(inputs, "labels", (1, 3), 5),
    ]:
        assert compared(*models, inputs | extra)[0] == 18


UNFLATTENED = {
    "a label after a pad": changed(padded(left=True), "labels", (1, 6), 5),
    "labels on pads": padded() | {"labels": padded()["input_ids"]},
    "a hole": changed(changed(padded(), "attention_mask", (0, 1), 0), "labels", (0, 2), -100),
    "four axes": padded() | {"attention_mask": torch.ones(3, 1, 9, 9, dtype=torch.bool)},
    "hidden states": padded() | {"output_hidden_states": True},
    "a cache": padded() | {"use_cache": True},
    "both directions": padded() | {"is_causal": False},
}


@pytest.mark.parametrize("name", UNFLATTENED)
def test_a_call_that_flattening_could_change_keeps_its_shape(name):
    assert compared(*pair("mistral"), UNFLATTENED[name])[::2] == (27, False)


def test_a_call_for_hidden_states_changes_no_later_batch():
    models = pair()
    models[1](**batch(), output_hidden_states=True)
    assert compared(*models, padded()) == (18, 12, True)


def test_what_the_caller_asks_for_is_returned():
    stock, patched = pair()
    torch.testing.assert_close(
        patched(**padded(), skip_logits=False).logits, stock(**padded()).logits, rtol=0, atol=1e-4
    )
    assert patched(**padded(), use_cache=True).past_key_values.get_seq_length() == 9
    cache = transformers.DynamicCache(config=patched.config)
    patched(**padded(), past_key_values=cache)
    assert cache.get_seq_length() == 9
    assert patched(**padded(), output_hidden_states=True).hidden_states[1].shape == (3, 9, 32)
    assert compared(stock, patched, padded())[0] == 18


@pytest.mark.parametrize(
    ("kind", "changes", "reason"),
    [
        ("gemma3_text", {"use_bidirectional_attention": True}, "not causal"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "length"),
    ],
)
def test_a_model_that_flattening_could_change_is_left_with_a_reason(kind, changes, reason):
    stock, patched = pair(kind, **changes)
    report = popcorn.patch(patched)
    assert reason in report.left["attn_varlen"]["model.layers.0.self_attn"] and "unpad" in report.left
    assert compared(stock, patched, padded()) == (27, 12, False)


class Mixing(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x.cumsum(1))


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.model.layers[1].mlp.register_forward_hook(lambda module, args, y: y.cumsum(1)),
        lambda model: model.model.register_forward_pre_hook(lambda module, args: None),
        lambda model: setattr(model.model.layers[0].mlp.up_proj, "__class__", Mixing),
        lambda model: setattr(model.lm_head, "__class__", Mixing),
        lambda model: setattr(model.config, "is_causal", False),
        lambda model: popcorn.unpatch(model.model.layers[0]),
    ],
)
def test_a_change_after_the_patch_is_noticed(change):
    models = pair()
    for model in models:
        change(model)
    assert compared(*models, padded())[::2] == (27, False)


@pytest.mark.parametrize(
    ("switch", "expected"),
    [
        ("attn_varlen", (27, 12, False)),
        ("unpad", (27, 12, False)),
        ("skip_unlabelled", (18, 18, True)),
        ("rope", (18, 12, True)),
        ("causal_mask", (18, 12, True)),
    ],
)
def test_switches(switch, expected):
    stock, patched = pair()
    assert set(popcorn.patch(patched, **{switch: False}).left[switch].values()) == {"switched off"}
    assert compared(stock, patched, padded()) == expected
    assert compared(stock, patched, PACKED)[2] == (switch != "attn_varlen")


def test_copies_run_flat_and_a_model_with_the_same_config_does_not_change():
    stock = build()
    patched, before = copy.deepcopy(stock, {id(stock.config): stock.config}), stock.config.to_dict()
    popcorn.patch(patched)
    for model in (patched, copy.deepcopy(patched), pickle.loads(pickle.dumps(patched))):
        assert compared(stock, model, padded()) == (18, 12, True)
    assert stock.config.to_dict() == before and stock.config._attn_implementation == "sdpa"


@pytest.mark.parametrize("backend", ["torch", "popcorn"])
@pytest.mark.parametrize("inputs", [padded(), batch()], ids=["padded", "dense"])
def test_no_labels_at_all(inputs, backend):
    inputs = inputs | {"labels": torch.full_like(inputs["labels"], -100)}
    for extra in ({}, {"num_items_in_batch": 5}):
        with popcorn.KERNELS["linear_cross_entropy"][backend]:
            expected, found = (step(model, inputs | extra) for model in pair())
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def test_nearly_all_rows_labelled_are_not_picked_out():
    ids = batch(2, 30)["input_ids"]
    assert compared(*pair(), {"input_ids": ids, "labels": ids}) == (60, 60, False)


def test_lora_with_checkpointing_under_autocast():
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(1)
        model.gradient_checkpointing_enable()
        config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
        return peft.get_peft_model(model, config).train()

    stock, patched = map(adapted, pair("qwen3"))
    assert compared(stock, patched, padded()) == (18, 12, True)
    truth = step(stock, padded())

    def error(model):
        found = step(model, padded(), lambda: torch.autocast("cpu"))
        return sum((found[name] - truth[name]).norm() / truth[name].norm() for name in truth)

    assert error(patched) < 1.5 * error(stock)


@pytest.mark.parametrize("inputs", [padded(), PACKED, batch()], ids=["padded", "packed", "window"])
def test_a_step_makes_one_copy_to_the_host_and_no_mask(inputs, monkeypatch):
    copies, model = [], pair("mistral")[1]
    monkeypatch.setattr("popcorn.hf.batch.Readback", lambda tensor: copies.append(tensor) or Readback(tensor))
    monkeypatch.setitem(transformers.masking_utils.ALL_MASK_ATTENTION_FUNCTIONS._global_mapping, "sdpa", pytest.fail)
    step(model, inputs)
    assert len(copies) == 1


def test_no_later_batch_needs_another_variant_of_a_kernel(monkeypatch):
    variants, counts = set(), []

    def note(plan, key, tensors):
        variants.add((id(plan[0]), key))

    for module in (glu, loss_kernels, norm_kernels, rotary_kernels):
        for kernel in (each for each in vars(module).values() if type(each) is Kernel):
            monkeypatch.setitem(kernel.run.__globals__, "_ordinary", note)
    model, ids = pair("qwen3")[1], batch(1, 37)["input_ids"]
    for inputs in (padded(), padded((17, 16)), padded((33, 2, 5)), PACKED, {"input_ids": ids, "labels": ids}):
        with forced("popcorn"):
            step(model, inputs)
        counts.append(len(variants))
    assert counts[0] > 10 and len(set(counts)) == 1


def test_long_batches_share_a_few_lengths_and_what_fills_them_changes_nothing():
    stock, patched = pair(num_hidden_layers=1)
    with popcorn.trace(quiet=True) as trace:
        for lengths in ((400, 330, 300), (400, 341, 303)):
            assert_alike(step(patched, padded(lengths)), step(stock, padded(lengths)))
    assert {item.case.dims["total"] for item in trace.cases if item.op == "attn_varlen"} == {1056}
