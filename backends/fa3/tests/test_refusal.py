"""FlashAttention-3 is on no package index, so all that can be tested is what a user without it sees."""

import pytest
import torch

from popcorn import KERNELS, BackendUnavailableError, BackendVersionError
from popcorn.backends.fa3 import MANIFEST
from popcorn.implementations.backends import device_refusal


def call(name, **how):
    x = torch.ones(1, 4, 2, 8, dtype=torch.bfloat16)
    arguments = (x, x, x) if name == "attn" else (x[0], x[0], x[0], torch.tensor([0, 4], dtype=torch.int32))
    return KERNELS[name](*arguments, **how)


@pytest.mark.parametrize("name", ["attn", "attn_varlen"])
@pytest.mark.parametrize(
    ("version", "error", "cause"),
    [(None, BackendUnavailableError, "which is not installed"), ("2.7.4", BackendVersionError, "2.7.4 is installed")],
)
def test_forcing_it_says_how_to_get_it_and_that_it_has_never_run(name, version, error, cause, monkeypatch):
    monkeypatch.setattr("popcorn.implementations.backends.library_version", lambda names: version)
    assert "fa3" not in KERNELS[name].available_backends()
    with pytest.raises(error, match=f"flash-attn-3.*{cause}: build the hopper folder.*never been run.*popcorn fill"):
        call(name, backend="fa3")


@pytest.mark.parametrize("capability", [(8, 9), (9, 0), (10, 0), (12, 0)])
def test_it_takes_only_hopper(capability, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert (device_refusal(MANIFEST, torch.device("cuda", 0)) is None) == (capability == (9, 0))
