"""Vision-language models that build their own masks, or add images' features between layers."""

import copy
import functools
import pickle

import miniature
import miniature_inputs
import pytest
import sweep
import torch

import popcorn

pytestmark = pytest.mark.filterwarnings("ignore::popcorn.UnvalidatedWarning")


@functools.cache
def pair(model_type):
    stock = miniature.build(miniature.IMAGE_TEXT, model_type)
    patched = copy.deepcopy(stock)
    popcorn.patch(patched)
    return stock, pickle.loads(pickle.dumps(patched)), miniature_inputs.image_batches(stock)


def attention_in(model_type, inputs):
    """The tokens that `attn_varlen` took, and whether `attn` ran."""
    stock, patched, _ = pair(model_type)
    with popcorn.trace(quiet=True) as trace:
        assert not sweep.difference(sweep.run(sweep.train, patched, inputs), sweep.run(sweep.train, stock, inputs))
    return {item.case.dims["total"] for item in trace.cases if item.op == "attn_varlen"}, "attn" in trace.choices


def as_text(inputs):
    return inputs | {"token_type_ids": torch.zeros_like(inputs["input_ids"])}


def test_a_model_with_masks_of_its_own_does_without_them_on_text():
    assert attention_in("gemma3", as_text(miniature_inputs.padded())) == ({miniature_inputs.REAL_TOKENS}, False)
    assert attention_in("gemma3", as_text(miniature_inputs.packed())) == ({17}, False)
    assert attention_in("gemma3", as_text(miniature_inputs.full()))[1]


def test_it_keeps_them_where_they_say_more():
    images = pair("gemma3")[2]["padded images"]
    marks_alone = {name: value for name, value in images.items() if name != "pixel_values"}
    for inputs in (images, marks_alone, as_text(miniature_inputs.packed()) | {"use_cache": True}):
        assert attention_in("gemma3", inputs) == (set(), False)


def test_masks_that_differ_on_text_are_left():
    model = miniature.build(miniature.IMAGE_TEXT, "gemma3")
    model.model.language_model.config = copy.copy(model.config.text_config)
    model.model.language_model.config.sliding_window = 2
    assert "not those of its text" in popcorn.patch(model).left["causal_mask"]["model"]


def test_features_that_are_added_between_layers_go_with_their_tokens():
    batches = pair("qwen3_vl")[2]
    padded = batches["padded images"]
    assert attention_in("qwen3_vl", padded) == ({int(padded["attention_mask"].sum())}, False)
    assert attention_in("qwen3_vl", batches["images"]) == (set(), True)


def test_an_image_in_the_padding_keeps_the_batchs_shape():
    inputs = copy.deepcopy(pair("qwen3_vl")[2]["padded images"])
    inputs["attention_mask"][0, :3], inputs["labels"][0, :4] = 0, -100
    inputs["position_ids"] = torch.arange(inputs["labels"].shape[1]).expand(3, 2, -1)
    assert attention_in("qwen3_vl", inputs) == (set(), False)
