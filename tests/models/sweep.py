"""Compares a patched and an unpatched miniature of each model type in the installed transformers."""

import argparse
import copy
import os
import re
import sys
import time
import traceback
import warnings
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

# transformers imports Triton, so the interpreter must be chosen first. A few configs would ask the Hub for a backbone.
if __name__ == "__main__":
    os.environ.update(TRITON_INTERPRET="1", HF_HUB_OFFLINE="1")

import miniature
import miniature_inputs
import torch
import transformers

import popcorn
from popcorn.hf import UnsupportedModelError

ALIKE, REFUSED, UNAVAILABLE, DIFFERS, BREAKS = "alike", "refused", "unavailable", "DIFFERS", "BREAKS"
TOLERANCE = 1e-4
# A gradient that is zero in exact arithmetic, as a key's bias has, is rounding noise on the scale of the others.
NOISE = 1e-7
FUSED_LOSS = "linear_cross_entropy"
# Liger's MODEL_TYPE_TO_APPLY_LIGER_FN. A text or vision tower with no head of its own is swept inside its model.
LIGER = re.findall(
    r"\w+",
    """deepseek_v2 deepseek_v3 deepseek_v4 exaone4 falcon_h1 gemma gemma2 gemma3 gemma3_text gemma4 gemma4_text glm4
    glm4v glm4v_moe gpt_oss granite hunyuan_v1_dense hunyuan_v1_moe internvl llama llama4 llama4_text llava ministral
    mistral mixtral mllama muse_glimmer nemotron olmo2 olmo3 paligemma phi3 qwen2 qwen2_5_vl qwen2_vl qwen3 qwen3_5
    qwen3_5_moe qwen3_5_moe_text qwen3_5_text qwen3_moe qwen3_next qwen3_vl qwen3_vl_moe smollm3 smolvlm""",
)


@dataclass
class Result:
    """`faults` has what differed or broke, and `skipped` what the unpatched model cannot do, each by check."""

    kind: str
    model_type: str
    verdict: str = ALIKE
    faults: dict = field(default_factory=dict)
    skipped: dict = field(default_factory=dict)
    compared: list = field(default_factory=list)
    ops: set = field(default_factory=set)
    fused: bool = False
    flat: bool = False
    patch_seconds: float = 0.0

    @property
    def failed(self):
        return self.verdict in (DIFFERS, BREAKS)

    def fail(self, verdict, check, why):
        self.verdict = BREAKS if self.verdict == BREAKS else verdict
        self.faults[check] = why

    def __str__(self):
        marks = ["fused"] * self.fused + ["flat"] * self.flat + ["images"] * ("images" in self.compared)
        parts = [f"{self.model_type:26} {self.kind:10} {self.verdict:11} {self.patch_seconds:.2f}s", *marks]
        parts.append(",".join(sorted(self.ops - {FUSED_LOSS})))
        for label, notes in [("", self.faults), ("unpatched ", self.skipped)]:
            checks = defaultdict(list)
            for check, why in notes.items():
                checks[why].append(check)
            parts += [f"| {label}{', '.join(names)}: {why}" for why, names in checks.items()]
        return " ".join(filter(None, parts))


def cause(error):
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {' '.join(str(error).split())[:160]} ({Path(place.filename).name}:{place.lineno})"


def train(model, inputs):
    model.train().zero_grad()
    output = model(**inputs)
    found = {name: output[name] for name in ("loss", "aux_loss") if torch.is_tensor(output.get(name))}
    if "loss" not in found:
        raise ValueError("it returns no loss")
    found["loss"].sum().backward()
    return found | {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def generate(model, inputs):
    """The logits too, since a random model's choice can survive a wrong cache."""
    prompt = {name: value for name, value in inputs.items() if name != "labels"}
    options = {"do_sample": False, "num_beams": 1, "output_logits": True, "return_dict_in_generate": True}
    output = model.eval().generate(**prompt, max_new_tokens=3, min_new_tokens=3, **options)
    return {"tokens": output.sequences, "logits": torch.stack(output.logits).clamp_min(-1e4)}


def run(action, model, inputs):
    """Some models draw random numbers whatever their config, and some write to their inputs."""
    torch.manual_seed(0)
    return {name: value.detach() for name, value in action(model, copy.deepcopy(inputs)).items()}


def difference(found, expected):
    """Says what is furthest off, or returns None. Each tensor is judged by its own size, so zeros cannot pass."""
    if odd := found.keys() ^ expected.keys():
        return f"only one of the two has {min(odd)}"
    floats = [value for name, value in expected.items() if value.is_floating_point() and "loss" not in name]
    floor = NOISE * max(float(value.norm()) for value in floats)
    excess = {}
    for name, truth in expected.items():
        value = found[name]
        if (value.dtype, value.shape) != (truth.dtype, truth.shape):
            return f"{name} is {value.dtype} {tuple(value.shape)}, not {truth.dtype} {tuple(truth.shape)}"
        if not truth.is_floating_point():
            if not torch.equal(value, truth):
                return f"other {name}"
        elif not (error := float((value - truth).norm())) <= TOLERANCE * float(truth.norm()) + floor:
            excess[name] = error / max(float(truth.norm()), floor)
    if not excess:
        return None
    worst = "loss" if "loss" in excess else max(excess, key=excess.get)
    return f"{worst} is off by {excess[worst]:.1e} ({len(excess)} of {len(expected)} tensors)"


def checks_of(model, result):
    batches = miniature_inputs.text_batches(model)
    if hasattr(miniature.text_config(model.config), "output_router_logits"):
        batches["router"] = batches["full"] | {"output_router_logits": True}
        batches["padded router"] = batches["right-padded"] | {"output_router_logits": True}
    prompts = {"greedy": batches["full"], "padded greedy": batches["left-padded"]}
    if result.kind == miniature.IMAGE_TEXT:
        try:
            batches |= miniature_inputs.image_batches(model)
            prompts["greedy images"] = batches["images"]
        except Exception as error:
            result.skipped["images"] = cause(error)
    return {name: (action, each[name]) for action, each in [(train, batches), (generate, prompts)] for name in each}


def expectations(model, result):
    """What the unpatched model gives, for each check that it can run."""
    able = {}
    for name, (action, inputs) in checks_of(copy.deepcopy(model), result).items():
        try:
            expected = run(action, model, inputs)
            if not all(value.isfinite().all() for value in expected.values()):
                raise ValueError("its results are not finite")
            able[name] = (action, inputs, expected)
        except Exception as error:
            result.skipped[name] = cause(error)
    return able


def compare(kind, model_type, patch=popcorn.patch):
    result = Result(kind, model_type)
    try:
        stock = miniature.build(kind, model_type)
        patched = copy.deepcopy(stock)
    except Exception as error:
        return Result(kind, model_type, UNAVAILABLE, skipped={"build": cause(error)})
    if not (checks := expectations(stock, result)):
        result.verdict = UNAVAILABLE
        return result
    state, start = torch.get_rng_state(), time.perf_counter()
    try:
        patch(patched)
    except UnsupportedModelError:
        result.verdict = REFUSED
    except Exception as error:
        result.fail(BREAKS, "patch", cause(error))
    result.patch_seconds = time.perf_counter() - start
    patched_well = result.verdict == ALIKE
    if not torch.equal(state, torch.get_rng_state()):
        result.fail(DIFFERS, "patch", "it changed the random state")
    if patched_well:
        _run_checks(patched, checks, result)
    return result


def _run_checks(model, checks, result):
    fused = []
    for name, (action, inputs, expected) in checks.items():
        try:
            with popcorn.trace(quiet=True) as trace:
                found = run(action, model, inputs)
        except Exception as error:
            result.fail(BREAKS, name, cause(error))
            continue
        if why := difference(found, expected):
            result.fail(DIFFERS, name, why)
        result.compared.append(name)
        result.ops |= set(trace.choices)
        if action is train:
            fused.append(FUSED_LOSS in trace.choices)
        if name == "right-padded":
            sizes = {size for item in trace.cases for size in item.case.dims.values()}
            result.flat = miniature_inputs.REAL_TOKENS in sizes and miniature_inputs.PADDED_TOKENS not in sizes
    result.fused = bool(fused) and all(fused)


def counts(results):
    """A Markdown table of the figures that have targets."""
    good = [each for each in results if each.verdict == ALIKE]
    rows = {
        "swept": results,
        "patched, and alike": good,
        "with the fused loss": [each for each in good if each.fused],
        "with padding left out": [each for each in good if each.flat],
        "compared with images": [each for each in good if "images" in each.compared],
        "refused": [each for each in results if each.verdict == REFUSED],
        "not run, even unpatched": [each for each in results if each.verdict == UNAVAILABLE],
        "that differ or break": [each for each in results if each.failed],
    }
    lines = ["| Types | Causal | Image-text |", "|---|---|---|"]
    for label, found in rows.items():
        causal = sum(each.kind == miniature.CAUSAL for each in found)
        lines.append(f"| {label} | {causal} | {len(found) - causal} |")
    liger = {each.model_type for each in results} & set(LIGER)
    lacking = sorted(liger & {each.model_type for each in results if not (each.verdict == ALIKE and each.fused)})
    slowest = max(results, key=lambda each: each.patch_seconds)
    exceptions = f" (not {', '.join(lacking)})" if lacking else ""
    return (
        "\n".join(lines)
        + f"\n\nOf {len(liger)} types that Liger patches, {len(liger) - len(lacking)} get the fused loss{exceptions}.\n"
        + f"The slowest `patch` took {slowest.patch_seconds:.1f} s ({slowest.model_type})."
    )


# The table's word for the ops that match. A word for each op would take a row a model.
FAMILIES = {"layers": "norm|rope|rotary|glu|mlp|^attn", "experts": "experts", "mixer": "delta|conv|ssd|scan|mamba"}


def summary(result):
    if result.verdict == UNAVAILABLE:
        missing = re.search(r"(?:requires the |No module named ')(\w+)", " ".join(result.skipped.values()))
        return f"not run: needs {missing[1]}" if missing else "not run: the unpatched miniature fails"
    if result.verdict != ALIKE:
        return result.verdict.lower()
    parts = [name for name, pattern in FAMILIES.items() if any(re.search(pattern, op) for op in result.ops)]
    return ", ".join(["loss"] * result.fused + parts + ["flat"] * result.flat) or "none of these"


def page(results):
    rows = defaultdict(lambda: defaultdict(list))
    for each in results:
        blind = each.kind == miniature.IMAGE_TEXT and each.verdict == ALIKE and "images" not in each.compared
        rows[summary(each)][each.kind].append(each.model_type + "†" * blind)
    order = sorted(rows, key=lambda row: (not row.startswith("loss"), "layers" not in row, row))
    table = [f"| {row} | {' | '.join(', '.join(rows[row][kind]) for kind in miniature.AUTO)} |" for row in order]
    return PAGE.format(version=transformers.__version__, counts=counts(results), table="\n".join(table))


PAGE = """# Model types

`python dev.py nox -s models` writes this page. It builds a tiny random float32 model of each type in transformers
{version}, and compares the [patched](models.md) model's loss, gradients and greedy tokens with the unpatched one's,
to 1e-4. Batches are full, padded on either side, packed, and with images. It runs on a CPU, so it checks the patch;
[kernels are judged separately](validation.md). `python tests/models/sweep.py TYPE` lists a type's ops, and any batch
that it cannot run unpatched.

{counts}

*loss* is the fused loss, on every training batch; *layers*, any of norms, rotation, gates and attention; *mixer*, a
recurrence or its convolution; *flat*, padding left out of the layers. † marks a type compared on text only.

| What ran | Causal | Image-text |
|---|---|---|
{table}
"""


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", metavar="TYPE", help="model types, such as llama; by default all")
    parser.add_argument("--write", type=Path, metavar="PAGE", help="write the table of model types here")
    options = parser.parse_args(arguments)
    if unknown := set(options.types) - {name for _, name in miniature.TYPES}:
        parser.error(f"not a causal or image-text type of this transformers: {', '.join(sorted(unknown))}")
    results = []
    for kind, name in miniature.TYPES:
        if name in options.types or not options.types:
            results.append(compare(kind, name))
            print(results[-1], flush=True)
    print(f"\n{counts(results)}")
    if options.write:
        options.write.write_text(page(results), encoding="utf-8")
    return int(any(each.failed for each in results))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    # Threads only slow down tensors this small.
    torch.set_num_threads(1)
    sys.exit(main())
