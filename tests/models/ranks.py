"""What each of two gloo ranks runs. The ranks get batches of different sizes, and different kernels."""

import contextlib
import copy
import datetime

import peft
import torch
import torch.distributed as dist
from tiny import FLOAT8_OPS, LORA_OPS, assert_alike, batch, build, forced, padded, pair, step
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp.wrap import CustomPolicy
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import popcorn
from popcorn.kernels import _float8_weights


def meet(rank, folder):
    patience = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", f"file://{folder}/meeting", patience, rank=rank, world_size=2)


def rank_main(rank, folder):
    meet(rank, folder)
    in_float8("torch", ["patch after fsdp"])
    whole_models(rank, [batch(2, 7, 0), batch(1, 5, 1)])
    # The second of these has no labels.
    whole_models(rank, [each | {"num_items_in_batch": 12} for each in (padded(), padded((2, 1)))])
    heads_with_collectives(rank)
    adapters(rank)
    a_head_whose_output_is_rounded()
    dist.destroy_process_group()


def whole_models(rank, batches):
    for tied, style in [(True, "ddp"), (True, "fsdp"), (False, "fsdp head"), (False, "patch after fsdp")]:
        stock = build(tie_word_embeddings=tied)
        model = copy.deepcopy(stock)
        halves = [{name: value.clone() for name, value in step(stock, each).items()} for each in batches]
        expected = {name: (halves[0][name] + halves[1][name]) / 2 for name in halves[0]}
        if style != "patch after fsdp":
            popcorn.patch(model)
        if style == "ddp":
            wrapped = torch.nn.parallel.DistributedDataParallel(model)
        else:
            mesh = dist.init_device_mesh("cpu", (2,))
            for module in [*model.model.layers, *([] if tied else [model.lm_head]), model]:
                wrapped = fully_shard(module, mesh=mesh)
        if style == "patch after fsdp":
            assert not (left := popcorn.patch(model).left), left
        with forced("popcorn" if rank else None), popcorn.trace(quiet=True) as trace:
            output = wrapped(**batches[rank])
            output.loss.backward()
        found = {name: p.grad if style == "ddp" else p.grad.full_tensor() for name, p in model.named_parameters()}
        assert_alike(found | {"loss": output.loss}, expected | {"loss": halves[rank]["loss"]})
        assert output.logits is None and ("attn_varlen" in trace.choices) == ("attention_mask" in batches[rank])
        popcorn.unpatch(model)
        with popcorn.trace(quiet=True) as trace:
            assert wrapped(**batches[rank]).logits is not None
        assert not trace.choices


def sharded(style, vocab, patched):
    model = build(vocab_size=vocab, hidden_size=8, num_hidden_layers=1)
    if "saved" in style:
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"]))
    elif "lora" in style:
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False))
    if patched:
        popcorn.patch(model)
    inside = model.lm_head.modules()
    units = [module for module in inside if type(module) is torch.nn.Linear and module.weight.requires_grad]
    if "fsdp1" in style:
        policy = CustomPolicy(lambda module: module in units)
        return FullyShardedDataParallel(
            model, auto_wrap_policy=policy, device_id=torch.device("cpu"), use_orig_params=True
        )
    mesh = dist.init_device_mesh("cpu", (2,))
    for unit in units:
        if "fsdp2" in style:
            fully_shard(unit, mesh=mesh)
        else:
            parallelize_module(unit, mesh, ColwiseParallel(output_layouts=Replicate()))
    return fully_shard(model, mesh=mesh) if "fsdp2" in style else model


def heads_with_collectives(rank):
    """98 tokens make two chunks, and 99 make three."""

    def shards(model, inputs):
        model.zero_grad()
        output = model(**inputs)
        (output.logits.mean() if output.loss is None else output.loss).backward()
        found = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
        return {name: grad.to_local() if isinstance(grad, DTensor) else grad for name, grad in found.items()}

    for style in ["fsdp1", "fsdp1 saved", "fsdp1 lora", "fsdp2 saved", "fsdp2 lora", "tensor parallel"]:
        vocab = 128256 if style == "fsdp1 saved" else 132
        popcorn.nn.chunks.SMALL_CHUNK = 99 * vocab // 3
        stock, model = sharded(style, vocab, False), sharded(style, vocab, True)
        # Tensor-parallel ranks share their batch.
        odd, short = rank and "fsdp" in style, batch(1, 5)
        unlabelled = [short | {"labels": labels} for labels in (torch.full((1, 5), -100), None)]
        ids = batch(1, 99 if odd else 98)["input_ids"]
        for inputs in ({"input_ids": ids, "labels": ids}, *(unlabelled if odd else (short, short))):
            assert_alike(shards(model, inputs), shards(stock, inputs))


def adapters(rank):
    """Where each adapter is a unit of its own, as PEFT's wrapping policy makes it, PEFT's layers run."""

    def gradients(style, patched):
        model = build()
        model.gradient_checkpointing_enable({"use_reentrant": False})
        layers, mesh = list(model.model.layers), dist.init_device_mesh("cpu", (2,))
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))
        if patched:
            popcorn.patch(model)
        factors = [module for name, module in model.named_modules() if name.endswith(("A.default", "B.default"))]
        units = [*(factors if "factors" in style else ()), *layers]
        if style == "ddp":
            model = torch.nn.parallel.DistributedDataParallel(model)
        elif "fsdp1" in style:
            policy = CustomPolicy(lambda module: module in units)
            model = FullyShardedDataParallel(
                model, auto_wrap_policy=policy, device_id=torch.device("cpu"), use_orig_params=True
            )
        else:
            for unit in (*units, model):
                fully_shard(unit, mesh=mesh)
        with contextlib.ExitStack() as stack, popcorn.trace(quiet=True) as trace:
            for name in LORA_OPS if rank else ():
                stack.enter_context(popcorn.KERNELS[name]["popcorn"])
            found = step(model, padded((7, 3) if rank else (2, 5)))
        assert (trace.choices.keys() >= set(LORA_OPS)) == (patched and "factors" not in style)
        return {name: each.to_local() if isinstance(each, DTensor) else each for name, each in found.items()}

    for style in ["ddp", "fsdp1", "fsdp1 factors", "fsdp2", "fsdp2 factors"]:
        assert_alike(gradients(style, True), gradients(style, False))


def float8_kernels_main(rank, folder):
    meet(rank, folder)
    in_float8("popcorn:triton", ["fsdp", "patch after fsdp"])
    dist.destroy_process_group()


def in_float8(backend, styles):
    """FSDP2 gathers each step's weights into the same memory, and counts no write. No rank may keep a whole copy."""

    def second_step(style):
        model, mesh = build(num_hidden_layers=1).bfloat16(), dist.init_device_mesh("cpu", (2,))
        if style != "patch after fsdp":
            popcorn.patch(model, float8=True)
        for unit in (*model.model.layers, model) if style else ():
            fully_shard(unit, mesh=mesh)
        if style == "patch after fsdp":
            popcorn.patch(model, float8=True)
        with contextlib.ExitStack() as stack, popcorn.trace(quiet=True) as trace:
            for name in FLOAT8_OPS:
                stack.enter_context(popcorn.KERNELS[name][backend])
            model(**batch()).loss.backward()
            with torch.no_grad():
                for parameter in model.parameters():
                    parameter.data.mul_(0.5)
            found = step(model, batch())
        assert trace.choices.keys() >= set(FLOAT8_OPS) and bool(_float8_weights._KEPT) == (not style)
        return {name: each.full_tensor() if isinstance(each, DTensor) else each for name, each in found.items()}

    *found, expected = map(second_step, (*styles, None))
    for each in found:
        assert_alike(each, expected, 0)


def a_head_whose_output_is_rounded():
    stock, model = pair()
    mesh, inputs = dist.init_device_mesh("cpu", (2,)), batch() | {"num_items_in_batch": 31}
    fully_shard(model.lm_head, mesh=mesh, mp_policy=MixedPrecisionPolicy(output_dtype=torch.bfloat16))
    found = step(fully_shard(model, mesh=mesh), inputs)
    assert_alike({name: g.full_tensor() if g.dim() else g for name, g in found.items()}, step(stock, inputs))
