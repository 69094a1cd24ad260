"""Puts one implementation before the judge, at sizes that a test chooses."""

import ast
import importlib
import os
import sys

import torch

from popcorn import KERNELS
from popcorn.declare.plan import check_cases, dims_for, usual_case
from popcorn.declare.samples import draw
from popcorn.measure.judge import judge


def small_case(name, dims=None, dtype="bfloat16", grad=True, tokens=6, **changes):
    """`dims` overrides the first check case's. `changes` sets options, and marks optional tensors present with True."""
    spec = KERNELS[name].spec
    fixed = spec.fixed_dims(check_cases(spec, "cuda")[0].case.dims)
    return usual_case(spec, dims_for(spec, tokens, fixed | (dims or {})), dtype, grad, changes)


def verdict_on(name, backend, case, device, thorough=False):
    op = KERNELS[name]
    impl = op.definition.named(backend)
    assert impl.limit_refusals(case) == []
    return judge(op.spec, impl.load(), case, draw(op.spec, case, device), device, thorough)


def assert_passes(name, backend, case, device, thorough=False):
    verdict = verdict_on(name, backend, case, device, thorough)
    assert verdict.status == "pass", f"{name}[{backend}]{case}: {verdict.status}: {verdict.reason}"


def main():
    """python tests/support/judging.py OP BACKEND [NAME=VALUE ...] tries every hazard in Triton's interpreter.

    A name is a dim, an option, an optional tensor, `dtype` or `grad`.
    """
    name, backend, *settings = sys.argv[1:]
    os.environ["TRITON_INTERPRET"] = "1"
    importlib.import_module("interpreter").complete()
    words = dict(setting.split("=") for setting in settings)
    given = {key: word if key == "dtype" else ast.literal_eval(word) for key, word in words.items()}
    spec = KERNELS[name].spec
    dims = {key: given.pop(key) for key in words if key in spec.dims and key not in spec.sized_by}
    case = small_case(name, dims, **given)
    verdict = verdict_on(name, backend, case, torch.device("cpu"), thorough=True)
    print(f"{name}[{backend}]{case}\n{verdict.status}: {verdict.reason}")


if __name__ == "__main__":
    main()
