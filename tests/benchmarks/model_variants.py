"""The ways to run a workload. Each may change its process for good, so each gets a process of its own."""

import contextlib
import gc
import importlib
import math
import os
import sys
import tempfile

import torch
import transformers
from model_workloads import batches, build, packed, tokenizer

CORE_WHEEL = ("torch", "inductor", "popcorn")
LOSS_CHUNKS_BY_HAND = 4


class Stock:
    # The parts of a batch that are not sent to the device.
    on_host, autocasts = (), False
    # Whether its libraries must come first on the path before anything is imported.
    starts_fresh = False

    def __init__(self, workload, library_folder=None):
        self.workload = workload
        # What every call passes beside its batch, and what the results say about this variant.
        self.arguments, self.notes = {}, {}
        if library_folder:
            sys.path.insert(0, str(library_folder))

    def model(self, workload, device):
        return build(workload, device)

    def batches(self, workload):
        return batches(workload)

    def watching(self):
        return contextlib.nullcontext()


class Liger(Stock):
    """Liger's patch for the family. Its defaults switch on every kernel that it has for training."""

    def __init__(self, workload, library_folder=None):
        super().__init__(workload, library_folder)
        # The search takes minutes.
        os.environ["LIGER_FUSED_MOE_AUTOTUNE"] = "0"
        from liger_kernel.transformers.monkey_patch import MODEL_TYPE_TO_APPLY_LIGER_FN

        MODEL_TYPE_TO_APPLY_LIGER_FN[workload.config["model_type"]]()


class ByHand(Liger):
    """What a user can add to Liger: larger chunks in its loss, and a flat batch with variable-length attention."""

    def __init__(self, workload, library_folder=None):
        super().__init__(workload, library_folder)
        # Liger cuts the tokens into about vocabulary / (hidden × this) chunks; 1 is its default.
        ratio = workload.config["vocab_size"] / workload.config["hidden_size"]
        self.arguments = {"chunk_mem_const": math.ceil(ratio / LOSS_CHUNKS_BY_HAND)}
        self.notes = {"flattened": workload.flattens, **self.arguments}

    def model(self, workload, device):
        return varlen_model(workload, device) if workload.flattens else build(workload, device)

    def batches(self, workload):
        return [flattened(batch) if workload.flattens else batch for batch in batches(workload)]


class LigerWithFla(Liger):
    """transformers takes FLA's delta rule if it can import it. On Hopper that needs Triton 3.7.1 or later."""

    starts_fresh = True

    def __init__(self, workload, library_folder=None):
        # Its search takes minutes, so it keeps Triton's usual cache.
        os.environ.pop("TRITON_CACHE_DIR", None)
        super().__init__(workload, library_folder)
        import fla.ops.gated_delta_rule
        import triton

        self.notes = {"versions": {"fla": fla.__version__, "triton": triton.__version__}}


class Unsloth(Stock):
    """Unsloth's own loader, called as its trainer calls it: on flat batches, under autocast."""

    on_host, autocasts = ("packed_seq_lengths",), True

    def __init__(self, workload, library_folder=None):
        super().__init__(workload, library_folder)
        os.environ |= {"HF_HUB_OFFLINE": "1", "UNSLOTH_DISABLE_STATISTICS": "1"}
        os.environ["UNSLOTH_COMPILE_LOCATION"] = f"{os.environ['TORCHINDUCTOR_CACHE_DIR']}/unsloth"
        from unsloth import FastLanguageModel

        self.loader = FastLanguageModel

    def model(self, workload, device):
        rank, model = workload.lora_rank, build(workload, device)
        adapters = {name: value for name, value in model.state_dict().items() if "lora_" in name}
        with tempfile.TemporaryDirectory() as folder:
            (model.unload() if rank else model).save_pretrained(folder)
            tokenizer().save_pretrained(folder)
            settings = {"dtype": torch.bfloat16, "load_in_4bit": False, "use_gradient_checkpointing": bool(rank)}
            model, _ = self.loader.from_pretrained(folder, 16384, full_finetuning=not rank, **settings)
        if rank:
            # Its own kind of checkpoint, "unsloth", saves memory by copying to the host, and is no faster.
            model = self.loader.get_peft_model(model, rank, lora_alpha=2 * rank, use_gradient_checkpointing=True)
            model.load_state_dict(adapters, strict=False)
        # Its trainer does this for a collator that leaves out padding.
        importlib.import_module("unsloth.utils.hf_packed_attention").enable_hf_packed_attention()
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        return model.train()

    def batches(self, workload):
        flat = [flattened(batch) for batch in batches(workload)]
        kept = ("input_ids", "labels", "position_ids")
        return [{name: each[name] for name in kept} | {self.on_host[0]: each["cu_seq_lens_q"].diff()} for each in flat]


class Popcorn(Stock):
    def __init__(self, workload, library_folder=None):
        super().__init__(workload)
        hold_to_core_wheel()

    def model(self, workload, device):
        import popcorn

        model = build(workload, device)
        self.notes["patch"] = repr(popcorn.patch(model))
        return model

    @contextlib.contextmanager
    def watching(self):
        import popcorn

        with popcorn.trace(quiet=True) as trace:
            yield
        self.notes |= {"choices": dict(trace.choices), "fallbacks": dict(trace.fallbacks)}


VARIANTS = {
    "stock": Stock,
    "liger": Liger,
    "liger-fla": LigerWithFla,
    "by-hand": ByHand,
    "unsloth": Unsloth,
    "popcorn": Popcorn,
}


def hold_to_core_wheel():
    """Hides from dispatch every backend that needs an extra, installed or not."""
    import popcorn

    for op in popcorn.KERNELS.values():
        offered = op.definition.implementations
        op.definition.implementations = {
            name: offered[name] for name in offered if name.partition(":")[0] in CORE_WHEEL
        }


def flattened(batch):
    batch = packed(batch)
    positions = batch["position_ids"][0]
    bounds = torch.cat([(positions == 0).nonzero()[:, 0], torch.tensor([len(positions)])])
    return batch | {"cu_seq_lens_q": bounds.int(), "max_length_q": int(bounds.diff().max())}


def varlen_attention(module, query, key, value, mask, *, cu_seq_lens_q, max_length_q, scaling, **options):
    query, key, value = (each.squeeze(0).transpose(0, 1) for each in (query, key, value))
    # transformers' window counts the token itself.
    window = options.get("sliding_window")
    sides = {"window_size_left": window - 1, "window_size_right": 0} if window else {}
    lengths = (cu_seq_lens_q, cu_seq_lens_q, max_length_q, max_length_q)
    output, *_ = torch.ops.aten._flash_attention_forward(
        query, key, value, *lengths, dropout_p=0.0, is_causal=True, return_debug_mask=False, scale=scaling, **sides
    )
    return output.unsqueeze(0), None


def varlen_model(workload, device):
    # transformers builds no mask for an attention that has no mask function.
    transformers.AttentionInterface.register("varlen", varlen_attention)
    return build(workload, device, "varlen")
