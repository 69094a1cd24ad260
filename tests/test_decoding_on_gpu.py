"""The capture itself, on the first-party kernels. models/test_cuda_graphs.py has all that a CPU can show."""

import concurrent.futures
import contextlib
import copy

import pytest
import torch
from decoding_agreement import shares_of_budget

import popcorn
from popcorn.hf.outlook import DECODING

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU"),
    pytest.mark.filterwarnings("ignore::popcorn.UnvalidatedWarning"),
]
SHAPE = {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2, "head_dim": 64}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.05, "pad_token_id": 0}
LAYERS = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}


@pytest.fixture(autouse=True)
def kernels():
    with contextlib.ExitStack() as stack:
        for name in DECODING:
            stack.enter_context(popcorn.KERNELS[name]["popcorn:triton"])
        yield


def switched(kind="llama", dtype=torch.bfloat16, **changes):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SHAPE | changes)
    stock = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).cuda().eval()
    return stock, (patched := copy.deepcopy(stock)), popcorn.patch(patched, cuda_graphs=True)


def generated(model, new=12, **options):
    # The GPU's generator is not to be used while another thread captures.
    ids = torch.randint(3, 512, (2, 40), generator=torch.Generator().manual_seed(1)).cuda()
    mask = (torch.arange(40) >= torch.tensor([[0], [29]])).long().cuda()
    options = {"eos_token_id": None, "return_dict_in_generate": True, "output_logits": True} | options
    return mask, model.generate(ids, attention_mask=mask, max_new_tokens=new, **options)


def assert_captured_and_right(stock, patched, report, new=12, **options):
    shares = shares_of_budget(stock, *generated(patched, new, **options))
    assert report.replaced["cuda_graphs"] and "cuda_graphs" not in report.left, report.left
    assert len(shares) == new and max(shares) <= 1


@pytest.mark.parametrize(("kind", "changes"), [("llama", {}), ("gemma3_text", LAYERS)])
def test_every_step_is_within_the_judges_budget_also_once_the_cache_has_grown(kind, changes, monkeypatch):
    models = switched(kind, **changes)
    monkeypatch.setattr("popcorn.hf.decode.generating.HEADROOM", 8)
    assert_captured_and_right(*models, 230, do_sample=True)


def test_an_early_stop_leaves_nothing_behind_for_the_next_call():
    stock, patched, report = switched()
    whole = generated(patched)[1].sequences
    short = generated(patched, eos_token_id=whole[:, 43].tolist())[1].sequences
    assert short.shape[1] <= 44 and torch.equal(generated(patched)[1].sequences, whole)
    with torch.cuda.stream(torch.cuda.Stream()):
        assert_captured_and_right(stock, patched, report)


def test_new_weights_are_seen_though_autocast_had_cast_the_old():
    stock, patched, report = switched()
    patched.float()
    for scale in (1.0, 2.0):
        with torch.no_grad():
            for model in (stock, patched):
                model.model.layers[0].mlp.down_proj.weight.mul_(scale)
        with torch.autocast("cuda", torch.bfloat16):
            mask, result = generated(patched)
        assert max(shares_of_budget(stock, mask, result)) <= 1 and "cuda_graphs" not in report.left, report.left


def test_the_references_are_captured_where_no_kernel_has_passed():
    with contextlib.ExitStack() as stack:
        for name in DECODING:
            stack.enter_context(popcorn.KERNELS[name]["torch"])
        assert_captured_and_right(*switched("gemma3_text", **LAYERS))


def test_two_threads_sample_while_each_captures():
    both = [switched(), switched()]
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda models: generated(models[1], 40, do_sample=True), both))
    for (stock, _, report), result in zip(both, results, strict=True):
        assert max(shares_of_budget(stock, *result)) <= 1 and "cuda_graphs" not in report.left, report.left


def test_lora():
    peft = pytest.importorskip("peft")
    *models, report = switched()
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    stock, patched = (peft.get_peft_model(each, copy.deepcopy(config)).eval() for each in models)
    patched.load_state_dict(stock.state_dict())
    assert_captured_and_right(stock, patched, report)


def test_release_gives_the_memory_back():
    _, patched, _ = switched()
    generated(patched)
    popcorn.release_graphs(patched)
    before = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    generated(patched)
    assert torch.cuda.memory_allocated() >= before[0] + 2 * 2 * 2 * 2 * 256 * 64 * 2
    popcorn.release_graphs(patched)
    assert torch.cuda.memory_allocated() == before[0] and torch.cuda.memory_reserved() <= before[1]


@pytest.mark.parametrize(
    ("wait", "reason"),
    [
        (lambda x: x.sum().item(), "waits for the GPU"),
        (lambda x: torch.cuda.synchronize(), "waits for the GPU"),
        (lambda x: torch.cuda.is_current_stream_capturing() and torch.cuda.synchronize(), "capture raised"),
    ],
    ids=["read", "synchronize", "only_in_a_capture"],
)
def test_a_step_that_waits_for_the_gpu_runs_as_before(wait, reason):
    stock, patched, report = switched()

    class Waiting(torch.nn.Identity):
        def forward(self, x):
            wait(x)
            return x

    # Code from elsewhere would be refused before any capture.
    Waiting.forward.__module__ = torch.nn.Identity.__module__
    patched.model.norm = torch.nn.Sequential(patched.model.norm, Waiting())
    with pytest.warns(popcorn.FallbackWarning, match="without CUDA graphs"):
        assert max(shares_of_budget(stock, *generated(patched, do_sample=True))) <= 1
    assert reason in report.left["cuda_graphs"]["generate"]
    # The allocator still frees, and another step is still captured.
    torch.empty(2**28, device="cuda")
    reserved = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= reserved - 2**30
    patched.model.norm = patched.model.norm[0]
    assert_captured_and_right(stock, patched, report, do_sample=True)
