"""One rank's part in comparing norms of DTensors with the plain result. A spawned process must be able to import it."""

import itertools

import torch
import torch.distributed as dist
from judging import small_case
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.utils.checkpoint import checkpoint

from popcorn import KERNELS
from popcorn.declare.samples import draw
from popcorn.measure.trial import as_outputs

OPS = ("rms_norm", "add_rms_norm", "rms_norm_gated", "rms_norm_linear", "layer_norm")


def spread(tensor, mesh, placement):
    if placement.is_partial():
        return DTensor.from_local(tensor * (3, -2)[mesh.get_rank()], mesh, [placement])
    return distribute_tensor(tensor, mesh, [placement])


def output_and_gradient(run, given):
    output = as_outputs(run(**given | {"x": given["x"].requires_grad_()}))[0]
    return output, *torch.autograd.grad(output.sin().sum(), given["x"])


def compare(name, run, mesh, placement):
    op = KERNELS[name]
    given = draw(op.spec, small_case(name, dtype="float32"), torch.device("cpu"))
    placed = {
        key: spread(value, mesh, placement if key == "x" else Replicate()) if torch.is_tensor(value) else value
        for key, value in given.items()
    }
    found = output_and_gradient(run, placed)
    expected = output_and_gradient(op.reference, given)
    torch.testing.assert_close([each.full_tensor() for each in found], expected, atol=1e-4, rtol=1e-4)
    return found[0]


def rank_main(rank, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/meeting", rank=rank, world_size=2)
    mesh, rms_norm = dist.init_device_mesh("cpu", (2,)), KERNELS["rms_norm"]
    for name, placement in itertools.product(OPS, (Partial(), Shard(-1))):
        compare(name, KERNELS[name], mesh, placement)
    assert compare("rms_norm", rms_norm, mesh, Shard(0)).placements == (Shard(0),)
    compare("rms_norm", lambda **given: checkpoint(rms_norm, **given, use_reentrant=False), mesh, Shard(-1))
    compiled = torch.compile(lambda **given: rms_norm(**given), backend="aot_eager", fullgraph=True)
    compare("rms_norm", compiled, mesh, Shard(-1))
    dist.destroy_process_group()
