"""Times every admitted implementation at lengths that have no record, and prints one JSON line a call."""

import json
import statistics

import torch
from pool import compile_together_then_time

from popcorn import KERNELS
from popcorn.declare.plan import dims_for, usual_case
from popcorn.declare.samples import draw
from popcorn.evidence.cost import cost_us
from popcorn.evidence.store import shipped_store
from popcorn.measure.timer import Step, time_step

TOKENS = (5, 100, 2500, 9000)


def steps_at(name, grad, tokens):
    op = KERNELS[name]
    case = usual_case(op.spec, dims_for(op.spec, tokens, op.spec.sizes.models[0]), "bfloat16", grad)
    arguments = draw(op.spec, case, torch.device("cuda", 0))
    for trainable in case.grad:
        arguments[trainable].requires_grad_()
    explanation = op.explain(**arguments)
    admitted = [candidate.impl for candidate in explanation.candidates if not candidate.objection]
    return explanation.backend, {impl.name: Step(op.spec, impl.load(), case, arguments) for impl in admitted}


def prepare(row):
    for tokens in TOKENS[:3]:
        for step in steps_at(*row, tokens)[1].values():
            step()
    return True


def measure(row, ready):
    calls = []
    for tokens in TOKENS:
        chosen, steps = steps_at(*row, tokens)
        rounds = [{name: time_step(step) for name, step in steps.items()} for _ in range(3)]
        cost = {name: statistics.median(cost_us(each[name], tokens, row[1]) for each in rounds) for name in steps}
        wall = {name: statistics.median(each[name].wall_us for each in rounds) for name in steps}
        calls.append({"op": row[0], "grad": row[1], "tokens": tokens, "chosen": chosen, "cost": cost, "wall": wall})
    return calls


if __name__ == "__main__":
    rows = [(name, grad) for grad in (True, False) for name in KERNELS if shipped_store().entries(name)]
    found = compile_together_then_time(rows, prepare, measure)
    for _, calls in found:
        print(*map(json.dumps, calls), sep="\n")
    raise SystemExit(len(found) < len(rows))
