"""What each of two gloo ranks runs. The ranks get batches of different sizes, and different kernels."""

import copy

import torch
import torch.distributed as dist
from tiny import assert_alike, batch, build, forced, step
from torch.distributed.fsdp import fully_shard

import popcorn


def rank_main(rank, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/meeting", rank=rank, world_size=2)
    batches = [batch(2, 7, 0), batch(1, 5, 1)]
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
        with forced("popcorn" if rank else None):
            output = wrapped(**batches[rank])
            output.loss.backward()
        found = {name: p.grad if style == "ddp" else p.grad.full_tensor() for name, p in model.named_parameters()}
        assert_alike(found | {"loss": output.loss}, expected | {"loss": halves[rank]["loss"]})
        assert output.logits is None
        popcorn.unpatch(model)
        with popcorn.trace(quiet=True) as trace:
            assert wrapped(**batches[rank]).logits is not None
        assert not trace.choices
    dist.destroy_process_group()
