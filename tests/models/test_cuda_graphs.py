"""`generate` under `cuda_graphs=True`, with a recorder in the graph's place."""

import concurrent.futures
import copy
import functools
import gc
import pickle
import sys
import threading
import warnings
import weakref

import pytest
import recorder
import torch
import transformers
from tiny import CONFIGS, SHAPE, batch, build, padded

import popcorn
from popcorn.hf.decode import capture, generating, turns, waits
from popcorn.hf.decode.held import HELD, Uncapturable

pytestmark = [
    pytest.mark.filterwarnings("ignore::popcorn.UnvalidatedWarning"),
    pytest.mark.filterwarnings("error::popcorn.FallbackWarning"),
]
REAL_LANE = capture.Lane
QUICK = ("mistral", "gemma3_text")
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture(autouse=True)
def events(monkeypatch):
    monkeypatch.setattr(capture, "Lane", recorder.Lane)
    monkeypatch.setattr(recorder.Lane, "events", [], raising=False)
    monkeypatch.setattr(generating, "CAPACITY_UNIT", 16)
    return recorder.Lane.events


def switched(stock):
    patched = copy.deepcopy(stock.eval())
    return stock, patched, popcorn.patch(patched, cuda_graphs=True)


@pytest.fixture(scope="module")
def patched_once():
    return switched(build())[:2]


@pytest.fixture
def models(patched_once):
    return copy.deepcopy(patched_once)


def prompts(lengths=(7, 2, 5)):
    given = padded(lengths, left=True)
    return {name: given[name] for name in ("input_ids", "attention_mask")}


def generated(model, given=None, **options):
    torch.manual_seed(3)
    usual = {"max_new_tokens": 6, "eos_token_id": None, "return_dict_in_generate": True, "output_logits": True}
    return model.generate(**given or prompts(), **usual | options)


def assert_same(stock, patched, given=None, **options):
    expected, found = (generated(model, given, **options) for model in (stock, patched))
    torch.testing.assert_close(found.logits, expected.logits, rtol=2e-4, atol=2e-4)
    assert torch.equal(found.sequences, expected.sequences)
    return expected, found


def cache_of(result):
    return next(value for value in result.values() if isinstance(value, transformers.Cache))


@pytest.mark.parametrize("kind", [each if each in QUICK else slow(each) for each in CONFIGS])
def test_each_step_gives_the_stock_logits_and_the_stock_cache_comes_back(kind, events):
    stock, patched, report = switched(build(kind))
    expected, found = map(cache_of, assert_same(stock, patched))
    assert report.replaced["cuda_graphs"] == [""] and events == ["record"] + ["replay"] * 5
    assert type(found) is type(expected) and found.get_seq_length() == expected.get_seq_length()
    real = torch.nn.functional.pad(prompts()["attention_mask"], (0, 5), value=1)[:, None, :, None]
    for ours, theirs in zip(found.layers, expected.layers, strict=True):
        seen = real[:, :, -ours.keys.shape[2] :]
        pairs = [(each.keys * seen, each.values * seen) for each in (ours, theirs)]
        torch.testing.assert_close(*pairs, rtol=2e-4, atol=2e-4)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("gemma2", {"attn_implementation": "eager", "attn_logit_softcapping": 1.0}),
        ("gpt_oss", {"num_local_experts": 2, "num_experts_per_tok": 1, "head_dim": 8, "sliding_window": 4}),
        slow("cohere", {}),
        ("hunyuan_v1_dense", {"head_dim": 8}),
    ],
)
def test_soft_caps_sinks_and_other_rotations(kind, changes, events):
    config = transformers.AutoConfig.for_model(kind, **SHAPE | changes)
    stock, patched, report = switched(transformers.AutoModelForCausalLM.from_config(config))
    assert_same(stock, patched)
    assert "replay" in events, report


def test_sampling_processors_stopping_and_streaming_are_transformers_own(models, events):
    class Streamer(list):
        put = list.append

        def end(self):
            self.append(torch.tensor(-1))

    class Stop(transformers.StoppingCriteria):
        def __call__(self, input_ids, scores):
            return (input_ids[:, -1] % 3 == 0) & (input_ids.shape[1] > 9)

    options = {"do_sample": True, "top_k": 9, "repetition_penalty": 1.4, "num_return_sequences": 2}
    options |= {"max_new_tokens": 60, "eos_token_id": [2, 5], "stopping_criteria": [Stop()]}
    expected, found = assert_same(*models, **options)
    assert 3 < len(found.logits) < 60 and (found.sequences[:, -1] == 0).any()
    assert cache_of(found).get_seq_length() == cache_of(expected).get_seq_length()
    # The step after the last token had begun.
    assert events.count("replay") == len(found.logits)
    streams = Streamer(), Streamer()
    for model, streamer in zip(models, streams, strict=True):
        generated(model, prompts([4]), streamer=streamer, **options | {"num_return_sequences": 1})
    assert len(streams[0]) > 3 and [each.tolist() for each in streams[0]] == [each.tolist() for each in streams[1]]


def test_no_step_runs_ahead_of_the_last_learned_position(events):
    config = transformers.GPT2Config(n_positions=9, n_embd=16, n_layer=1, n_head=2, vocab_size=131, pad_token_id=0)
    stop = [lambda input_ids, scores: torch.tensor([input_ids.shape[1] > 9])]
    assert_same(*switched(transformers.GPT2LMHeadModel(config))[:2], prompts([7]), stopping_criteria=stop)
    assert events.count("replay") == 2


def test_one_recording_serves_other_prompts_and_a_full_cache_grows(models, events, monkeypatch):
    monkeypatch.setattr(generating, "HEADROOM", 4)
    assert_same(*models)
    assert_same(*models, prompts((3, 9, 9)))
    assert_same(*models, {"inputs_embeds": torch.randn(3, 4, 32)})
    assert events.count("record") == 1
    assert_same(*models, max_new_tokens=13)
    assert events.count("record") == 2 and HELD[models[1]].step.cache.capacity == 32
    assert_same(*models, {"input_ids": batch(1, 1)["input_ids"]})


def test_a_cache_that_cannot_grow_goes_on_as_before(models, events, monkeypatch):
    def once(lane, work):
        if events:
            raise torch.OutOfMemoryError
        return record(lane, work)

    record = recorder.Lane.record
    monkeypatch.setattr(generating, "HEADROOM", 4)
    monkeypatch.setattr(recorder.Lane, "record", once)
    with pytest.warns(popcorn.FallbackWarning, match="no room"):
        expected, found = map(cache_of, assert_same(*models, max_new_tokens=14))
    assert events.count("replay") == 9 and found.get_seq_length() == expected.get_seq_length()


def test_a_cache_that_forgets_more_than_the_attention_does_is_followed(models, events):
    keyword = next(name for name, value in generated(models[0]).items() if isinstance(value, transformers.Cache))
    assert_same(*models)
    config, given = transformers.MistralConfig(**SHAPE, sliding_window=4), {"input_ids": batch(3)["input_ids"]}
    logits = (generated(model, given, **{keyword: transformers.DynamicCache(config=config)}).logits for model in models)
    torch.testing.assert_close(*logits, rtol=2e-4, atol=2e-4)
    assert events.count("replay") == 10


def test_what_was_returned_outlasts_later_calls_and_an_interrupted_one(models):
    class Interrupts(list):
        def put(self, tokens):
            self.append(tokens)
            if len(self) == 4:
                raise KeyboardInterrupt

    kept = copy.deepcopy(first := generated(models[1]))
    with pytest.raises(KeyboardInterrupt):
        generated(models[1], prompts((4, 4, 6)), streamer=Interrupts())
    assert_same(*models, prompts((3, 9, 9)))
    found, expected = ([each.logits, [(x.keys, x.values) for x in cache_of(each).layers]] for each in (first, kept))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_token_that_a_stopping_criterion_rewrites_is_the_one_that_is_fed(models):
    def force(input_ids, scores):
        input_ids[:, -1] = 7 + input_ids.shape[1]
        return torch.tensor(False)

    assert_same(*models, stopping_criteria=[force])


def test_other_threads_pause_for_a_capture_and_share_no_cache(patched_once, events, monkeypatch):
    (stock, patched), other = copy.deepcopy(patched_once), copy.deepcopy(patched_once[1])
    began, record = threading.Event(), recorder.Lane.record
    expected = generated(stock).sequences

    def until_the_capture(input_ids, scores):
        events.append("token")
        if input_ids.shape[1] == 9:
            began.set()
            while not turns.TURNS._is_taken and not done.is_set():
                done.wait(0.001)
        return scores

    def recorded_alone(lane, work):
        before = len(events)
        result = record(lane, work)
        assert events[before:] == ["record"]
        return result

    monkeypatch.setattr(recorder.Lane, "record", recorded_alone)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        done, theirs = threading.Event(), pool.submit(generated, patched, logits_processor=[until_the_capture])
        try:
            assert began.wait(60)
            with pytest.warns(popcorn.FallbackWarning, match="is using its cache"):
                assert_same(stock, patched, prompts((3, 2, 6)))
            assert_same(stock, other)
        finally:
            done.set()
    assert torch.equal(theirs.result().sequences, expected)
    assert [each for each in events if each != "replay"] == [
        "token",
        "record",
        *["token"] * 2,
        "record",
        *["token"] * 3,
    ]


def test_a_thread_that_cannot_pause_only_puts_the_capture_off(models, events, monkeypatch):
    monkeypatch.setattr(turns, "MOST_SECONDS", 0.01)
    warns = pytest.warns(popcorn.FallbackWarning, match="did not pause")
    with concurrent.futures.ThreadPoolExecutor(1) as pool, turns.TURNS.generating(), warns:
        pool.submit(assert_same, *models).result()
    assert events == []
    assert_same(*models)
    assert "replay" in events


def test_a_callers_cache_carries_a_conversation_on(models, events):
    keyword = next(name for name, value in generated(models[0]).items() if isinstance(value, transformers.Cache))

    def conversation(model):
        ids, options = batch(1, 5)["input_ids"], {keyword: transformers.DynamicCache(), "max_new_tokens": 4}
        first = model.generate(ids, **options)
        return generated(model, {"input_ids": torch.cat((first, ids), 1)}, **options).logits

    torch.testing.assert_close(*map(conversation, models), rtol=2e-4, atol=2e-4)
    assert events.count("replay") == 6


def test_training_between_two_calls_is_seen_and_so_are_weights_that_moved(models, events):
    before = assert_same(*models)[1]
    for model in models:
        model.train()(**batch()).loss.backward()
        torch.optim.SGD(model.eval().parameters(), 0.1).step()
    assert not torch.allclose(assert_same(*models)[1].logits[1], before.logits[1], atol=0.01)
    assert events.count("record") == 1
    for model in models:
        model.lm_head.weight.data = model.lm_head.weight.flip(0)
    assert_same(*models)
    for model in models:
        model.model.layers[0].self_attn.scaling *= 3
    assert_same(*models)


def test_a_resize_a_cast_and_assigned_weights_are_seen(models, events):
    def resize(model):
        torch.manual_seed(0)
        model.resize_token_embeddings(160, mean_resizing=False)

    def assign(model):
        model.load_state_dict({name: each.flip(0) for name, each in model.state_dict().items()}, assign=True)

    assert_same(*models)
    for change in (resize, assign, lambda model: model.half().float(), torch.nn.Module.double):
        for model in models:
            change(model)
        assert_same(*models)
    assert events.count("replay") == 25


def test_training_is_seen_through_cached_parametrisations(models):
    for model in models:
        torch.nn.utils.parametrizations.weight_norm(model.model.layers[0].self_attn.o_proj)
    with pytest.warns(popcorn.FallbackWarning, match="parametrised"):
        for _ in range(2):
            for model in models:
                model.model.layers[0].self_attn.o_proj.parametrizations.weight.original0.data.neg_()
            with torch.nn.utils.parametrize.cached():
                assert_same(*models)


def test_code_that_comes_after_the_capture_is_run(models, events, monkeypatch):
    assert_same(*models)
    hook = torch.nn.modules.module.register_module_forward_hook(lambda m, _, y: -y if type(m) is torch.nn.Linear else y)
    with hook, pytest.warns(popcorn.FallbackWarning, match="hooks"):
        assert_same(*models)
    assert_same(*models)
    monkeypatch.setattr(torch.nn.Embedding, "forward", lambda self, ids: -self.weight[ids])
    with pytest.warns(popcorn.FallbackWarning, match="not known"), monkeypatch.context() as patch:
        patch.setattr("popcorn.notices._given", set())
        assert_same(*models)


def test_adapters_may_come_change_and_go_after_the_patch(models, events):
    peft = pytest.importorskip("peft")
    assert_same(*models)

    def adapted(model):
        torch.manual_seed(1)
        return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)).eval()

    stock, patched = map(adapted, models)
    assert_same(stock, patched)
    for model in (stock, patched):
        for weight in filter(lambda each: each.requires_grad, model.parameters()):
            weight.data.mul_(1.5)
    assert_same(stock, patched)
    assert events.count("record") == 2
    with stock.disable_adapter(), patched.disable_adapter():
        assert_same(stock, patched)
    for model in (stock, patched):
        model.merge_adapter()
    assert_same(stock, patched)
    for model in (stock, patched):
        model.unmerge_adapter()
        torch.manual_seed(2)
        model.add_adapter("other", peft.LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False))
    for name in ("other", "default"):
        for model in (stock, patched):
            model.set_adapter(name)
        assert_same(stock, patched)
    assert_same(stock.merge_and_unload(), patched.merge_and_unload())
    assert events.count("replay") == 40


def test_accelerates_autocast_around_the_forward_is_recorded(models, events):
    accelerate = pytest.importorskip("accelerate")
    accelerator = accelerate.Accelerator(mixed_precision="bf16", cpu=True)
    try:
        stock, patched = map(accelerator.prepare_model, models)
    finally:
        accelerate.state.AcceleratorState._reset_state(True)
    expected, found = (generated(each, max_new_tokens=2).logits[1] for each in (stock, patched))
    assert "replay" in events and torch.equal(found, found.bfloat16().float())
    assert (found - expected).norm() < 0.05 * expected.norm()


def test_the_cache_is_given_back_and_keeps_no_model_alive(patched_once):
    stock, patched = copy.deepcopy(patched_once)
    assert_same(stock, patched)
    cache = weakref.ref(HELD[patched].step.cache)
    popcorn.release_graphs(patched)
    assert cache() is None
    assert_same(stock, patched)
    cache, model = weakref.ref(HELD[patched].step.cache), weakref.ref(patched)
    del patched
    gc.collect()
    assert cache() is model() is None
    with pytest.raises(popcorn.ArgumentError, match="expected a model"):
        popcorn.release_graphs("model")


def test_a_pickle_keeps_the_switch_and_unpatch_removes_it(models, events):
    stock, patched = models[0], pickle.loads(pickle.dumps(models[1]))
    assert_same(stock, patched)
    popcorn.unpatch(patched)
    assert_same(stock, patched)
    assert type(patched) is type(stock) and patched not in HELD and events.count("replay") == 5


def test_what_cannot_be_captured_runs_as_before_and_the_report_says_why(events, monkeypatch):
    stock, patched, report = switched(build())

    def refused(reason, given=None, **options):
        with pytest.warns(popcorn.FallbackWarning, match=reason):
            assert_same(stock, patched, given, **options)
        assert reason in report.left["cuda_graphs"]["generate"] and reason in repr(report)

    def out_of_memory(*_):
        raise torch.OutOfMemoryError

    refused("beam search", num_beams=2)
    refused("no cache", use_cache=False)
    refused("not a plain DynamicCache", cache_implementation="static")
    refused("output_hidden_states", output_hidden_states=True)
    refused("more than padding on the left", prompts() | {"attention_mask": padded((7, 6, 7))["attention_mask"]})
    with patched.lm_head.register_forward_hook(lambda *_: None):
        refused("hooks")
    with monkeypatch.context() as patch:
        patch.setattr(capture, "Lane", REAL_LANE)
        refused("not on a CUDA GPU")
    with monkeypatch.context() as patch:
        patch.setattr(recorder.Lane, "record", out_of_memory)
        popcorn.release_graphs(patched)
        refused("no room")
    assert events == []
    popcorn.release_graphs(patched)
    assert_same(stock, patched, prompts((3, 2)))
    assert "cuda_graphs" not in report.left


def test_a_capture_that_cuda_refuses_runs_as_before_but_a_lost_context_raises(models, monkeypatch):
    def raising(message):
        def record(*_):
            raise RuntimeError(f"{message}\nCompile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.")

        monkeypatch.setattr(recorder.Lane, "record", record)

    raising("CUDA error: device-side assert triggered")
    with pytest.raises(RuntimeError, match="triggered"):
        generated(models[1])
    raising("CUDA error: operation failed due to a previous error during capture")
    with pytest.warns(popcorn.FallbackWarning, match="capture raised.*previous error"):
        assert_same(*models)


def test_a_steps_own_waits_are_found_before_any_capture(monkeypatch):
    def read():
        warnings.warn("called a synchronizing CUDA operation", stacklevel=1)

    monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", lambda: 0)
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", lambda mode: None)
    for work in (read, lambda: torch.Stream(device="cpu").synchronize()):
        with pytest.raises(Uncapturable, match=r"waits for the GPU, in .*test_cuda_graphs\.py"):
            waits.refuse_waits(work)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        waits.refuse_waits(lambda: pool.submit(read).result())
    assert sys.getprofile() is None


@pytest.mark.parametrize(("kind", "ops"), [("llama", "decode_attn decode_glu decode_qkv"), slow("phi3", "decode_attn")])
def test_the_report_names_what_a_step_runs(kind, ops):
    _, patched, report = switched(build(kind))
    generated(patched)
    with popcorn.trace(quiet=True) as traced:
        generated(patched)
    assert {op for op in traced.choices if op.startswith("decode")} == set(ops.split())
    assert report.decodes == dict.fromkeys(ops.split(), "torch") and f"popcorn fill {ops}`" in repr(report)
    assert f"only on a CUDA GPU, runs\n    the torch reference: {ops.replace(' ', ', ')}" in repr(report)
    assert popcorn.patch(patched).decodes == {}


def test_a_model_that_drops_its_cache_partway_goes_on_as_before(events):
    stock, patched, _ = switched(build("phi3", original_max_position_embeddings=9))
    with pytest.warns(popcorn.FallbackWarning, match="partway"):
        assert_same(stock, patched)
    assert "replay" in events


def test_a_model_that_cannot_be_captured_is_named_by_the_patch():
    stock, patched, report = switched(build(rope_parameters={"rope_type": "dynamic", "factor": 2.0}))
    assert "follows the batch's length" in report.left["cuda_graphs"][""] and "cuda_graphs" not in report.replaced
    assert_same(stock, patched)


def test_without_the_switch_a_growing_cache_stays_off_cudnn(monkeypatch):
    model, seen = build().eval(), []
    assert "cuda_graphs" not in popcorn.patch(model).left
    model.model.norm.register_forward_hook(lambda *_: seen.append(torch.backends.cuda.cudnn_sdp_enabled()))
    generated(model, max_new_tokens=3)
    model(**batch())
    monkeypatch.setattr("popcorn.hf.plans.MOST_PAIRS", 9)
    generated(model, max_new_tokens=2)
    assert seen == [False, False, False, True, True, False]


def test_a_model_that_trains_in_float8_takes_the_same_steps_in_bf16():
    _, patched, _ = switched(build(num_hidden_layers=1).bfloat16())
    popcorn.patch(both := copy.deepcopy(patched), cuda_graphs=True, float8=True)
    assert torch.equal(*(torch.stack(generated(model).logits) for model in (patched, both)))
    popcorn.hf.release_graphs(both)
    with popcorn.trace(quiet=True) as trace:
        generated(both.train())
    # Once, for the prompt.
    assert trace.choices["float8_linear"].total() == 1 and {"decode_qkv", "decode_glu"} <= trace.choices.keys()
