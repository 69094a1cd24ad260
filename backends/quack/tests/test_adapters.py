"""QuACK runs only on a GPU, so this checks what the adapters pass against the pinned library's signatures."""

import importlib
import inspect

import pytest
import torch

from popcorn import KERNELS
from popcorn.backends.quack import MANIFEST
from popcorn.declare.plan import check_cases
from popcorn.declare.samples import draw
from popcorn.implementations.backends import install_refusal
from popcorn.measure import layouts

ENTRY_POINTS = {
    "rms_norm": ("popcorn.backends.quack.norm", "rmsnorm"),
    "add_rms_norm": ("popcorn.backends.quack.norm", "rmsnorm"),
    "layer_norm": ("popcorn.backends.quack.norm", "layernorm_fwd"),
    "softmax": ("quack", "softmax"),
    "cross_entropy": ("quack", "cross_entropy"),
    "rotary_embedding": ("popcorn.backends.quack.positional", "apply_rotary_emb"),
    "hadamard_transform": ("quack.transform.hadamard", "hadamard_transform"),
}


class Reached(Exception):
    pass


def test_the_pinned_version_is_the_supported_one():
    assert install_refusal(MANIFEST) is None


@pytest.mark.parametrize("name", [adapter.op for adapter in MANIFEST.adapters])
def test_the_library_gets_arguments_that_bind_and_are_dense(name, monkeypatch):
    op, (module, attribute) = KERNELS[name], ENTRY_POINTS[name]
    signature = inspect.signature(getattr(importlib.import_module(module), attribute))

    def inspect_call(*args, **kwargs):
        raise Reached([value for value in signature.bind(*args, **kwargs).arguments.values() if torch.is_tensor(value)])

    monkeypatch.setattr(importlib.import_module(module), attribute, inspect_call)
    arguments = draw(op.spec, check_cases(op.spec, "cuda")[0].case, torch.device("cpu"))
    awkward = {key: layouts.sliced(value) if torch.is_tensor(value) else value for key, value in arguments.items()}
    with pytest.raises(Reached) as reached:
        op.spec.call(op.definition.named("quack").load(), awkward)
    assert all(tensor.is_contiguous() and tensor.data_ptr() % 16 == 0 for tensor in reached.value.args[0])
