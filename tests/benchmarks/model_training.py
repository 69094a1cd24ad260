"""Trains one variant of one workload, and measures it."""

import collections
import contextlib
import gc
import itertools
import json
import re
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch
import transformers
from model_variants import Liger, Stock, Torchao
from model_workloads import batches, real_tokens

# The first pattern that a kernel's name matches says what it works on.
WORK = {
    "attention": "sdpa|flash|fmha|cudnn",
    "products": "nvjet|gemm|cublas|_fused_(up|down)_proj|_moe_bwd_(down_proj|dW|dX)|^(gated|plain|ungated|outer)$",
    "optimiser": "FusedOptimizer",
    "rest": "",
}
TOP_KERNELS = 40


def now(device):
    """The time, once the device has finished its work."""
    getattr(torch, device.type).synchronize()
    return time.perf_counter()


def release_memory():
    gc.collect()
    torch.cuda.empty_cache()


def by_work(kernel_ms):
    totals = dict.fromkeys(WORK, 0.0)
    for name, spent in kernel_ms.items():
        totals[next(work for work, pattern in WORK.items() if re.search(pattern, name))] += spent
    return totals


@contextlib.contextmanager
def profiling(device):
    """Yields the milliseconds and the launches of each GPU kernel, by name, which are filled in at the block's end."""
    kernel_ms, launches = collections.Counter(), collections.Counter()
    with torch.profiler.profile(activities=[getattr(torch.profiler.ProfilerActivity, device.type.upper())]) as profile:
        yield kernel_ms, launches
        now(device)
    # `profile.events()` takes many seconds over a step of 40,000 launches.
    with tempfile.TemporaryDirectory() as folder:
        profile.export_chrome_trace(f"{folder}/trace.json")
        events = json.loads(Path(folder, "trace.json").read_text(errors="replace"), strict=False)["traceEvents"]
    for event in events:
        if event.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset"):
            kernel_ms[event["name"]] += event["dur"] / 1000
            launches[event["name"]] += 1


def warm_up(variant, device):
    """Loads the libraries and compiles the first batch's kernels, on two layers, so that many can do so at once."""
    workload = replace(variant.workload.shallow(), steps=0)
    if type(variant) is Stock:
        # Its logits are large, and nothing is compiled for them.
        workload = replace(workload, config=workload.config | {"vocab_size": 512})
    model = variant.model(workload, device)
    with torch.autocast(device.type, torch.bfloat16, enabled=workload.trainer or variant.autocasts):
        loss = model(**_placed(variant, variant.batches(workload)[0], device)).loss
    loss.backward()
    now(device)


class Meter(transformers.TrainerCallback):
    """Times the very first step, the first pass and the later passes, and waits for the device only between them.

    Then it publishes those results, and profiles one more step.
    """

    def __init__(self, variant, device, publish, profiles):
        self.variant, self.device, self.publish, self.profiles = variant, device, publish, profiles
        workload = variant.workload
        one_pass = list(range(1, 1 + workload.steps))
        # Each span's batches, by index.
        self.spans = {"first_step": [0], "first_pass": one_pass, "later": workload.later_batches()}
        self.order = [*itertools.chain(*self.spans.values()), 1]
        self.ends = list(itertools.accumulate(map(len, self.spans.values())))
        self.losses, self.marks, self.built_logits = [], [], False
        self.watch, self.profile = contextlib.ExitStack(), contextlib.ExitStack()

    def on_forward(self, model, inputs, output):
        self.losses.append(output.loss.detach())
        self.built_logits |= torch.is_tensor(output.logits)

    def on_train_begin(self, *args, **kwargs):
        self.marks.append(now(self.device))

    def on_step_end(self, *args, **kwargs):
        step = len(self.marks)
        self.marks.append(now(self.device) if step in self.ends else time.perf_counter())
        if step == self.ends[-1]:
            self._publish_timings()
            self.watch.enter_context(self.variant.watching())
            if self.profiles:
                self.kernels = self.profile.enter_context(profiling(self.device))
        elif step == self.ends[-1] + 1 and self.profiles:
            self.profile.close()
            self._publish_profile(*self.kernels)

    def _publish_timings(self):
        if self.built_logits and isinstance(self.variant, Liger | Torchao):
            raise RuntimeError("the model built its logits, so Liger's fused loss did not run")
        tokens = [real_tokens(batch) for batch in batches(self.variant.workload)]
        bounds = itertools.pairwise(self.marks[end] for end in [0, *self.ends])
        spans = {
            name: {"steps": len(indices), "tokens": sum(tokens[index] for index in indices), "seconds": end - start}
            for (name, indices), (start, end) in zip(self.spans.items(), bounds, strict=True)
        }
        self.publish(
            status="ok",
            **spans,
            peak_gib=torch.cuda.max_memory_allocated() / 2**30 if self.device.type == "cuda" else None,
            losses=[loss.item() for loss in self.losses],
            built_logits=self.built_logits,
            # The host runs ahead of the device, so these only show where a stall fell.
            host_step_s=[round(end - start, 4) for start, end in itertools.pairwise(self.marks)],
        )

    def _publish_profile(self, kernel_ms, launches):
        if kernel_ms:
            top = kernel_ms.most_common(TOP_KERNELS)
            kernels = [{"name": name[:300], "ms": round(ms, 3), "launches": launches[name]} for name, ms in top]
            self.publish(gpu_ms=by_work(kernel_ms), launches=launches.total(), kernels=kernels)


def train(variant, device, publish, profiles):
    workload, meter = variant.workload, Meter(variant, device, publish, profiles)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    model = variant.model(workload, device)
    model.register_forward_hook(meter.on_forward)
    with meter.watch:
        (_with_trainer if workload.trainer else _with_loop)(model, variant, device, meter)
    publish(**variant.notes)


def _placed(variant, batch, device):
    sent = {name: value for name, value in batch.items() if torch.is_tensor(value) and name not in variant.on_host}
    return batch | {name: value.to(device) for name, value in sent.items()} | variant.arguments


def _with_loop(model, variant, device, meter):
    workload = variant.workload
    placed = [_placed(variant, batch, device) for batch in variant.batches(workload)]
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=workload.learning_rate, fused=True)
    # Dispatch may choose differently at each length, so it is watched at them all.
    watched = range(2, 1 + workload.steps) if workload.layout == "padded" and "patch" in variant.notes else ()
    meter.on_train_begin()
    for index in [*meter.order, *watched]:
        with torch.autocast(device.type, torch.bfloat16, enabled=variant.autocasts):
            loss = model(**placed[index]).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        meter.on_step_end()


def _with_trainer(model, variant, device, meter):
    workload = variant.workload
    made = variant.batches(workload)
    rows = [{name: made[at][name][row] for name in made[at]} for at in meter.order for row in range(workload.rows)]
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            bf16=True,
            optim="adamw_torch_fused",
            learning_rate=workload.learning_rate,
            per_device_train_batch_size=workload.rows,
            num_train_epochs=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            use_cpu=device.type == "cpu",
        )
        trainer = transformers.Trainer(
            model,
            arguments,
            data_collator=lambda rows: transformers.default_data_collator(rows) | variant.arguments,
            train_dataset=rows,
            callbacks=[meter],
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
