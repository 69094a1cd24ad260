import copy
import inspect
import pickle

import pytest
import torch
import transformers
from tiny import CONFIGS, SHAPE, assert_alike, batch, build, forced, pair, step
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import popcorn

pytestmark = pytest.mark.filterwarnings("ignore::popcorn.UnvalidatedWarning")


@pytest.mark.parametrize("backend", [None, "popcorn"])
@pytest.mark.parametrize("kind", CONFIGS)
def test_loss_and_gradients_match_and_every_op_is_dispatched(kind, backend):
    stock, patched = pair(kind)
    with popcorn.trace(quiet=True) as trace, forced(backend):
        assert_alike(step(patched, batch()), step(stock, batch()))
    gate = "geglu" if "gemma" in kind else "swiglu"
    own = {
        "mistral": {"attn_varlen"},
        "qwen3": {"attn", "norm_rope"},
        "gemma2": {"attn", "attn_varlen"},
        "gemma3_text": {"attn_varlen", "norm_rope"},
    }.get(kind, {"attn"})
    assert set(trace.choices) == {"rms_norm", "add_rms_norm", "rope", gate, "linear_cross_entropy", *own}


@pytest.mark.parametrize(("kind", "backend"), [*((kind, None) for kind in CONFIGS), ("qwen3", "popcorn")])
def test_generate_with_a_cache_and_left_padding(kind, backend):
    stock, patched = (model.eval() for model in pair(kind))
    ids = batch(length=5)["input_ids"]
    ids[0, :2] = 0
    inputs = {"input_ids": ids, "attention_mask": ids != 0, "do_sample": False, "max_new_tokens": 3}
    inputs |= {"output_logits": True, "return_dict_in_generate": True}
    with forced(backend):
        found, expected = patched.generate(**inputs), stock.generate(**inputs)
    torch.testing.assert_close(found.logits, expected.logits, rtol=1e-4, atol=1e-4)
    assert torch.equal(found.sequences, expected.sequences)


@pytest.mark.parametrize("kind", CONFIGS)
def test_training_builds_no_full_logits_but_evaluation_returns_them(kind):
    stock, patched = pair(kind)
    inputs, rows = batch(4, 25), []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            tensors = [t for t in tree_leaves(result) if torch.is_tensor(t) and t.shape[-1:] == (SHAPE["vocab_size"],)]
            rows.extend(tensor.shape[:-1].numel() for tensor in tensors)
            return result

    with Watch():
        output = patched(**inputs)
        output.loss.backward()
    assert output.logits is None and 0 < max(rows) <= 50
    expected = stock(**inputs)
    for found in (patched(**inputs, skip_logits=False), patched.eval()(**inputs)):
        torch.testing.assert_close((found.loss, found.logits), (expected.loss, expected.logits), rtol=1e-4, atol=1e-4)
    assert patched(**inputs, skip_logits=True).logits is None


@pytest.mark.parametrize(
    "extra",
    [
        {"position_ids": torch.tensor([[0, 1, 2, 0, 1, 2, 3], [0, 1, 0, 1, 2, 3, 4]]), "use_cache": False},
        {"use_cache": False},
        {"use_cache": False, "attention_mask": torch.arange(7).expand(2, 7) > 1},
        {"num_items_in_batch": 31},
        {"num_items_in_batch": torch.tensor(31)},
        {"num_items_in_batch": 31, "labels": torch.full((2, 7), -100)},
        {"shift_labels": batch(seed=1)["labels"]},
        {"labels": batch()["input_ids"], "ignore_index": int(batch()["input_ids"][0, 3])},
        {"logits_to_keep": 3, "labels": batch()["labels"][:, -3:]},
    ],
    ids=lambda extra: "-".join(extra),
)
@pytest.mark.parametrize("backend", [None, "popcorn"])
def test_the_loss_follows_its_arguments(extra, backend):
    stock, patched = pair()
    with forced(backend):
        assert_alike(step(patched, batch() | extra), step(stock, batch() | extra))


def test_outputs_keep_their_form():
    stock, patched = pair()
    found, expected = (model(**batch(), output_hidden_states=True) for model in (patched, stock))
    torch.testing.assert_close(found.hidden_states, expected.hidden_states, rtol=1e-4, atol=1e-4)
    assert type(found) is type(expected) and set(expected) - set(found) == {"logits"}
    as_tuple = patched(batch()["input_ids"], labels=batch()["labels"], return_dict=False)
    assert type(as_tuple) is tuple and as_tuple[0] == found.loss
    assert inspect.signature(patched.forward) == inspect.signature(stock.forward)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
def test_gradient_checkpointing_even_if_the_forced_block_ends_before_the_backward(kind, reentrant):
    stock, patched = pair(kind)
    patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    passes = []
    patched.model.layers[0].mlp.register_forward_pre_hook(lambda *_: passes.append(1))
    assert_alike(step(patched, batch(), lambda: forced("popcorn")), step(stock, batch()))
    assert len(passes) == 2


@pytest.mark.parametrize("backend", [None, "popcorn"])
@pytest.mark.parametrize("precision", ["autocast", "bf16"])
@pytest.mark.parametrize("kind", ["qwen3", pytest.param("gemma2", marks=pytest.mark.slow)])
def test_half_precision_is_as_near_to_float32_as_the_stock_model(kind, precision, backend):
    stock, patched = pair(kind)
    truth = step(copy.deepcopy(stock), batch())

    def error(model):
        model = model.bfloat16() if precision == "bf16" else model
        found = step(model, batch(), lambda: torch.autocast("cpu", enabled=precision == "autocast"))
        return sum((found[name] - truth[name]).norm() / truth[name].norm() for name in truth)

    with forced(backend):
        assert error(patched) < 1.5 * error(stock)


@pytest.mark.parametrize("kind", ["qwen2", "gemma3_text"])
def test_saving_copying_and_unpatching(kind, tmp_path):
    stock, patched = pair(kind)
    assert list(patched.state_dict()) == list(stock.state_dict())
    patched.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).train()
    assert type(loaded) is type(stock) and loaded.config.architectures == [type(stock).__name__]
    expected = step(stock, batch())
    assert_alike(step(loaded, batch()), expected)
    twins = [copy.deepcopy(patched), pickle.loads(pickle.dumps(patched))]
    popcorn.patch(patched)
    popcorn.unpatch(patched)
    assert [type(module) for module in patched.modules()] == [type(module) for module in stock.modules()]
    for twin in twins:
        assert twin(**batch()).logits is None and twin.lm_head.weight is twin.model.embed_tokens.weight
        assert_alike(step(twin, batch()), expected)
    with popcorn.trace(quiet=True) as trace:
        step(stock, batch()), step(patched, batch())
    assert not trace.choices


@pytest.mark.parametrize("switch", ["rms_norm", "add_rms_norm", "rope", "swiglu", "linear_cross_entropy"])
def test_each_switch_leaves_its_op_out_and_says_so(switch):
    stock, patched = pair()
    report = popcorn.patch(patched, **{switch: False})
    with popcorn.trace(quiet=True) as trace:
        assert_alike(step(patched, batch()), step(stock, batch()))
    assert switch not in trace.choices and switch not in report.replaced and "switched off" in repr(report)
    assert len(trace.choices) >= 3 and set(trace.choices) <= set(report.replaced)


def test_what_someone_else_changed_is_left_with_a_reason():
    models = [build(hidden_act="relu"), build(hidden_act="relu")]
    for model in models:
        model.model.layers[0].post_attention_layernorm.register_forward_hook(lambda module, args, y: 2 * y)
        model.model.norm.forward = torch.tanh
        model.lm_head.register_forward_hook(lambda module, args, y: y / 3)
    report = popcorn.patch(models[0])
    assert {switch: list(left) for switch, left in report.left.items()} == {
        "add_rms_norm": ["model.layers.0"],
        "rms_norm": ["model.norm"],
        "swiglu": ["model.layers.0.mlp", "model.layers.1.mlp"],
        "linear_cross_entropy": [""],
        "attn_varlen": ["model.layers.0.self_attn", "model.layers.1.self_attn"],
        "unpad": [""],
        "skip_unlabelled": [""],
    }
    for model in models:
        model.model.layers[1].post_attention_layernorm.register_forward_hook(lambda module, args, y: y + 1)
    assert_alike(step(models[0], batch()), step(models[1], batch()))


def test_a_loss_function_of_the_users_own_is_kept():
    models = pair()
    for model in models:
        model.loss_function = lambda logits, labels, vocab_size, **rest: logits.square().mean()
    assert_alike(step(models[1], batch()), step(models[0], batch()))
    assert "loss function of its own" in repr(popcorn.patch(models[1]))


def test_a_model_with_nothing_to_recognise_is_refused():
    with pytest.raises(popcorn.hf.UnsupportedModelError, match="nothing in Sequential is a norm"):
        popcorn.patch(torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU()))
    with pytest.raises(popcorn.PopcornError, match=r"expected a transformers model or another nn\.Module, got str"):
        popcorn.patch("meta-llama/Llama-3.2-1B")
    with pytest.raises(popcorn.ArgumentError, match="'rope'"):
        popcorn.patch(build(), rope="no")


def test_a_model_with_another_head_gets_the_rest():
    config = transformers.LlamaConfig(**SHAPE)
    stock = transformers.LlamaForSequenceClassification(config)
    patched, inputs = copy.deepcopy(stock), batch() | {"labels": torch.tensor([0, 1])}
    assert set(popcorn.patch(patched).replaced) == {"rms_norm", "add_rms_norm", "rope", "swiglu", "causal_mask", "attn"}
    assert_alike(step(patched, inputs), step(stock, inputs))


@pytest.mark.parametrize("kind", ["llama", "qwen3"])
def test_compiled_attention_gets_no_explicit_mask_unless_positions_are_given(kind):
    torch.compiler.reset()
    stock, patched = pair(kind, use_cache=False, num_hidden_layers=1)
    graphs = []
    patched.compile(fullgraph=True, backend=lambda graph, inputs: graphs.append(graph.code) or graph)
    for inputs in (batch(), batch() | {"position_ids": torch.tensor([[0, 1, 2, 0, 1, 2, 3]])}):
        assert_alike(step(patched, inputs), step(stock, inputs))
    assert ["is_causal = True" in code for code in graphs] == [True, False]


def test_recomputing_the_gate_holds_less_and_changes_no_gradient(monkeypatch):
    monkeypatch.setattr("popcorn.hf.mlp.FEWEST_RECOMPUTED_ELEMENTS", 0)
    stock, patched = pair()
    expected, recomputed = step(stock, batch()), []
    for share, objective in [(0, "time"), (0.25, "time"), (0, "memory")]:
        popcorn.patch(patched, recompute=share)
        with popcorn.objective(objective), popcorn.trace(quiet=True) as trace:
            assert_alike(step(patched, batch()), expected)
        recomputed.append(trace.choices["swiglu"].total() - 2)
    assert recomputed == [0, 1, 2]


@pytest.mark.parametrize("autocast", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("weights", [torch.bfloat16, torch.float32], ids=str)
def test_the_gate_is_recomputed_under_autocast(weights, autocast, monkeypatch):
    monkeypatch.setattr("popcorn.hf.mlp.FEWEST_RECOMPUTED_ELEMENTS", 0)
    stock, patched = (build().to(weights) for _ in range(2))
    popcorn.patch(patched, rms_norm=False, rope=False, linear_cross_entropy=False, cross_entropy=False, recompute=1)
    with popcorn.trace(quiet=True) as trace:
        found, expected = (step(model, batch(), lambda: torch.autocast("cpu", autocast)) for model in (patched, stock))
    assert trace.choices["swiglu"].total() == 4
    assert_alike(found, expected)


@pytest.mark.parametrize(
    ("kind", "backend", "compiler"),
    [
        ("llama", None, "aot_eager"),
        pytest.param("gemma3_text", None, "aot_eager", marks=pytest.mark.slow),
        pytest.param("phi3", "popcorn", "inductor", marks=pytest.mark.slow),
    ],
)
@pytest.mark.torch_from("2.11")
def test_a_patched_model_compiles_to_one_graph_for_every_length(kind, backend, compiler):
    torch.compiler.reset()
    stock, patched = pair(kind, use_cache=False, num_hidden_layers=1, sliding_window=64)
    patched.compile(fullgraph=True, dynamic=True, backend=compiler)
    with forced(backend):
        assert_alike(step(patched, batch(3, 11)), step(stock, batch(3, 11)))
        with torch._dynamo.config.patch(error_on_recompile=True):
            assert_alike(step(patched, batch(5, 13)), step(stock, batch(5, 13)))


def test_the_report_is_short_for_any_depth_and_says_what_will_run():
    shallow, deep = (popcorn.patch(build("qwen3", num_hidden_layers=count)) for count in (1, 12))
    assert repr(shallow) == repr(deep) and len(repr(deep).splitlines()) <= 5
    assert set(deep.runs.values()) == {"torch"} and {"rms_norm", "attn", "norm_rope"} < deep.runs.keys()
    with popcorn.KERNELS["swiglu"]["popcorn"]:
        assert "popcorn kernels: swiglu" in repr(deep)


def test_a_warning_names_the_line_that_called_the_model():
    with pytest.warns(popcorn.UnvalidatedWarning) as given:
        pair()[1](**batch())
    assert {each.filename for each in given if each.category is popcorn.UnvalidatedWarning} == {__file__}


def test_a_report_pickled_before_its_later_fields_still_prints():
    report = popcorn.patch(build())
    earlier = copy.copy(report)
    for name in ("mixer_ops", "options", "decoding_ops"):
        del vars(earlier)[name]
    loaded = pickle.loads(pickle.dumps(earlier))
    assert loaded.replaced == report.replaced and loaded.runs == report.runs and repr(loaded) == repr(report)
