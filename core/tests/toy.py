"""A user's op, and records for it on made-up GPUs, for testing selection with no kernel and no GPU."""

from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor

import popcorn
from popcorn.declare.plan import usual_case
from popcorn.evidence.record import Timing
from popcorn.evidence.store import local_store

CPU = torch.device("cpu")


def scale(
    x: Float[Tensor, "... hidden"],
    weight: Float[Tensor, "hidden"],
    bias: Float[Tensor, "hidden"] | None = None,
    gain: float = 2.0,
) -> Float[Tensor, "... hidden"]:
    return x * weight * gain if bias is None else x * weight * gain + bias


def new_op(*names):
    """A fresh op with a correct implementation under each name. `op.calls` lists the ones that ran."""
    op = popcorn.register_kernel(options={"gain": popcorn.Free(probe=0.5, low=0.0)})(scale)
    op.calls = []
    for name in names:
        op.register(name)(_logging(op, name))
    return op


def _logging(op, name):
    def implementation(x, weight, bias, gain):
        op.calls.append(name)
        return scale(x, weight, bias, gain)

    return implementation


def inputs(rows=8, hidden=64, **kwargs):
    return torch.randn(rows, hidden, **kwargs), torch.randn(hidden, **kwargs)


def record(op, impl, rows=8, hidden=64, us=None, status="pass", grad=False, dtype="float32", place=None, **fields):
    case = usual_case(op.spec, {"...": rows, "hidden": hidden}, dtype, grad)
    made = op.definition.record(op.definition.named(impl), case, CPU, status, "" if status == "pass" else "the reason")
    timing = us if us is None or isinstance(us, Timing) else Timing(float(us), 0.0)
    return replace(
        made, **{"thorough": True, "timing": timing, "environment": made.environment._replace(**place or {})} | fields
    )


def store(op, *records):
    local_store().append(records)
    op._router.look()


def store_times(op, rows=8, hidden=64, **times):
    store(op, *(record(op, impl, rows, hidden, us) for impl, us in times.items()))
