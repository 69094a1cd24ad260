"""The whole-model workloads: each is a model's shape with random weights, and batches of seeded tokens or of text."""

import itertools
import math
import random
import re
from dataclasses import dataclass, replace
from pydoc_data.topics import topics

import tokenizers
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

IGNORED = -100
WORDS = ["<pad>", "<s>", "</s>", *(f"w{number}" for number in range(500))]
LLAMA_1B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
    "max_position_embeddings": 131072,
}
LLAMA_8B = LLAMA_1B | {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "tie_word_embeddings": False,
}
GEMMA3_1B = {
    "model_type": "gemma3_text",
    "vocab_size": 262144,
    "hidden_size": 1152,
    "intermediate_size": 6912,
    "num_hidden_layers": 26,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "sliding_window": 512,
}
QWEN3_30B_A3B = {
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
}
GPT_OSS_20B = {
    "model_type": "gpt_oss",
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 24,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "sliding_window": 128,
}
QWEN3_5 = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 8,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
}
TINY = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 128,
    "moe_intermediate_size": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "sliding_window": 8,
    "num_experts": 4,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}


@dataclass(frozen=True)
class Workload:
    """A run is one step, a first pass over `steps` new batches, and `passes` more over the same lengths."""

    model: str
    config: dict
    rows: int
    length: int
    # "full" rows; chat-like rows "padded" to the longest; or chats "packed" into one row.
    layout: str = "full"
    longest_chat: int = 2048
    steps: int = 2
    passes: int = 2
    # Trainer's default. It moves about half of the bf16 weights at each step; a smaller one would be rounded away.
    learning_rate: float = 5e-5
    lora_rank: int = 0
    trainer: bool = False
    # Each pass reads on in a real text. Otherwise the tokens are random, and each pass memorises the same ones.
    text: bool = False
    # Who runs it beside stock, Liger and Popcorn.
    peers: tuple = ("by-hand",)

    @property
    def flattens(self):
        """Whether variable-length attention has anything to skip. On full rows, SDPA's own kernel is faster."""
        return self.layout != "full" or "sliding_window" in self.config

    def __str__(self):
        batch = {
            "full": f"{self.rows} × {self.length:,}",
            "padded": f"{self.rows} chat-like rows, padded",
            "packed": f"{self.length:,} chat-like tokens, packed",
        }[self.layout]
        lora = f"; LoRA of rank {self.lora_rank}, checkpointed" * bool(self.lora_rank)
        return f"{self.model}; {batch}{'; text' * self.text}{lora}{'; `Trainer(bf16=True)`' * self.trainer}"

    def later_batches(self):
        """By index, those of the passes after the first."""
        later = range(self.steps * self.passes)
        return [1 + (self.steps + step if self.text else step % self.steps) for step in later]

    def shallow(self):
        """Two layers, one of each kind, which need the same kernels as all of them."""
        kinds = list(dict.fromkeys(getattr(configure(self.config), "layer_types", None) or ()))
        layers = {"layer_types": kinds} if len(kinds) == 2 else {}
        return replace(self, config=self.config | layers | {"num_hidden_layers": 2})

    def tiny(self):
        config = {name: TINY.get(name, value) for name, value in self.shallow().config.items()}
        sizes = {"length": self.length // 256, "longest_chat": 32}
        return replace(self, model=f"a toy {config['model_type']}", config=config, learning_rate=1e-2, **sizes)


def _layers(config, count):
    return config | {"num_hidden_layers": count}


FINE_TUNERS = ("by-hand", "unsloth")
IN_FLOAT8 = ("by-hand", "torchao", "popcorn-float8")
WORKLOADS = {
    "trainer": Workload("Llama 3.2 1B", LLAMA_1B, 4, 4096, steps=3, passes=4, trainer=True),
    "dense": Workload("Llama 3.2 1B", LLAMA_1B, 4, 4096, peers=IN_FLOAT8),
    "dense8b": Workload("8 layers of Llama 3.1 8B", _layers(LLAMA_8B, 8), 4, 4096, peers=IN_FLOAT8),
    "sft": Workload("Llama 3.2 1B", LLAMA_1B, 8, 0, "padded", steps=24, passes=1, peers=FINE_TUNERS),
    "packed": Workload("Llama 3.2 1B", LLAMA_1B, 1, 16384, "packed", passes=1),
    "lora": Workload(
        "Llama 3.1 8B", LLAMA_8B, 4, 0, "padded", steps=4, passes=1, learning_rate=2e-4, lora_rank=16, peers=FINE_TUNERS
    ),
    "window": Workload("Gemma 3 1B", GEMMA3_1B, 2, 4096),
    "moe": Workload("6 layers of Qwen3-30B-A3B", _layers(QWEN3_30B_A3B, 6), 2, 4096, peers=()),
    "sinks": Workload("4 layers of gpt-oss-20b", _layers(GPT_OSS_20B, 4), 1, 4096, peers=()),
    "hybrid": Workload("8 layers of Qwen3.5, 2,048 wide", QWEN3_5, 2, 4096, passes=2, peers=("liger-fla",)),
}


def configure(config):
    return transformers.AutoConfig.for_model(**config)


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="</s>")


def random_model(config, device, attention=None, seed=0):
    torch.manual_seed(seed)
    with device:
        return transformers.AutoModelForCausalLM.from_config(
            configure(config), dtype=torch.bfloat16, attn_implementation=attention
        )


def build(workload, device, attention=None):
    model = random_model(workload.config | {"use_cache": False}, device, attention)
    if workload.lora_rank:
        import peft

        model.gradient_checkpointing_enable({"use_reentrant": False})
        lora = peft.LoraConfig(r=workload.lora_rank, lora_alpha=2 * workload.lora_rank, target_modules="all-linear")
        with device:
            model = peft.get_peft_model(model, lora)
    return model.train()


def _lengths(workload, draws):
    """Chats are log-normal: at full size their median is 400 tokens, and they run from 32 to 2,048."""
    if workload.layout == "full":
        return [workload.length] * workload.rows
    scale = workload.longest_chat / 2048
    chats = (math.ceil(scale * min(max(400 * draws.lognormvariate(0, 0.8), 32), 2048)) for _ in itertools.count())
    if workload.layout == "padded":
        return list(itertools.islice(chats, workload.rows))
    lengths = []
    while room := workload.length - sum(lengths):
        lengths.append(min(next(chats), room))
    return lengths


def _text(vocab):
    """The language reference that every Python carries, in pieces of up to four letters. It starts again at its end."""
    pieces = re.findall(r"\w{1,4}|\S", " ".join(topics.values()))
    ids = {piece: 3 + at % (vocab - 3) for at, piece in enumerate(dict.fromkeys(pieces))}
    return itertools.cycle(map(ids.get, pieces))


def batches(workload):
    """The very first step's batch, then those of a pass; with text, those of every pass."""
    draws, generator, vocab = random.Random(0), torch.Generator().manual_seed(0), workload.config["vocab_size"]
    first, *one_pass = (_lengths(workload, draws) for _ in range(1 + workload.steps))
    text, made = workload.text and _text(vocab), []
    for lengths in [first, *one_pass * (1 + workload.passes * workload.text)]:
        if text:
            ids = [torch.tensor(list(itertools.islice(text, length))) for length in lengths]
        else:
            ids = [torch.randint(3, vocab, (length,), generator=generator) for length in lengths]
        prompt = 0 if workload.layout == "full" else 0.4
        labels = [row.masked_fill(torch.arange(len(row)) < prompt * len(row), IGNORED) for row in ids]
        batch = {"input_ids": pad_sequence(ids, True), "labels": pad_sequence(labels, True, IGNORED)}
        if workload.layout != "full":
            batch["attention_mask"] = pad_sequence([torch.ones_like(row) for row in ids], True)
        made.append(packed(batch) if workload.layout == "packed" else batch)
    return made


def packed(batch):
    """The real tokens in one row, told apart by `position_ids`."""
    ids = batch["input_ids"]
    real = batch.get("attention_mask", torch.ones_like(ids)).bool()
    positions = batch.get("position_ids", real.cumsum(1) - 1)[real]
    # No sequence's last token may be asked for the next one's first.
    labels = batch["labels"][real].masked_fill(positions == 0, IGNORED)
    return {"input_ids": ids[real][None], "labels": labels[None], "position_ids": positions[None]}


def real_tokens(batch):
    return int(batch["attention_mask"].sum()) if "attention_mask" in batch else batch["input_ids"].numel()
