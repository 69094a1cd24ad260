"""Small random models of each supported architecture, and a way to compare two of them."""

import contextlib
import copy

import torch
import transformers

import popcorn

SHAPE = {
    "vocab_size": 131,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.2,
}
GEMMA = {"head_dim": 16, "sliding_window": 4, "final_logit_softcapping": 2.0}
CONFIGS = {
    "llama": {},
    "mistral": {"sliding_window": 4},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 16},
    "gemma2": GEMMA,
    "gemma3_text": GEMMA,
    "phi3": {"partial_rotary_factor": 0.5},
}
OPS = ("rms_norm", "add_rms_norm", "rope", "swiglu", "geglu", "cross_entropy", "linear_cross_entropy")
LORA_OPS = ("lora_linear", "lora_qkv", "lora_mlp")
FLOAT8_OPS = ("float8_linear", "float8_qkv", "float8_mlp", "float8_norm")


def build(kind="llama", **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SHAPE | CONFIGS[kind] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.3 * torch.randn_like(parameter) * (parameter.dim() == 1)
    return model.train()


def pair(kind="llama", **changes):
    stock = build(kind, **changes)
    patched = copy.deepcopy(stock)
    popcorn.patch(patched)
    return stock, patched


def batch(rows=2, length=7, seed=0):
    ids = torch.randint(3, SHAPE["vocab_size"], (rows, length), generator=torch.Generator().manual_seed(seed))
    return {"input_ids": ids, "labels": ids.masked_fill(ids % 4 == 0, -100)}


def padded(lengths=(9, 3, 6), left=False, seed=0):
    """Each row's first two tokens are a prompt."""
    ids, lengths = batch(len(lengths), max(lengths), seed)["input_ids"], torch.tensor(lengths)[:, None]
    place = torch.arange(ids.shape[1]) - (ids.shape[1] - lengths) * left
    real = (place >= 0) & (place < lengths)
    return {"input_ids": ids * real, "attention_mask": real.long(), "labels": ids.where(real & (place > 1), -100)}


def packed(*rows):
    """Each row is the lengths of its documents."""
    positions = torch.stack([torch.cat([torch.arange(length) for length in row]) for row in rows])
    return batch(*positions.shape) | {"position_ids": positions, "use_cache": False}


def step(model, inputs, context=contextlib.nullcontext):
    model.zero_grad()
    with context():
        loss = model(**inputs).loss
    loss.backward()
    return {"loss": loss.detach(), **{name: p.grad for name, p in model.named_parameters() if p.grad is not None}}


def assert_alike(found, expected, tolerance=1e-4):
    """Relative to each tensor's own size, so that a gradient of zeros cannot pass."""
    assert found.keys() == expected.keys()
    for name, truth in expected.items():
        assert found[name].dtype == truth.dtype, name
        assert (found[name] - truth).float().norm() <= tolerance * truth.float().norm() + 1e-7, name


@contextlib.contextmanager
def forced(backend):
    with contextlib.ExitStack() as stack:
        for name in OPS if backend else ():
            stack.enter_context(popcorn.KERNELS[name][backend])
        yield
