"""Each first-party `experts` before the judge, and what the judge does not look at."""

import pytest
import torch
from judging import assert_passes, small_case

from popcorn import KERNELS
from popcorn.declare.samples import draw

OURS = ("popcorn", "popcorn:grouped_fused", "popcorn:grouped")
GPT_OSS = {"gate_up_bias": True, "down_bias": True, "interleaved": True, "alpha": 1.702, "up_offset": 1.0, "limit": 1.5}
CLAMPED_GELU = {"gate": "geglu", "alpha": 1.3, "limit": 0.9, "limit_after": True}
THIN = {"experts": 3, "top_k": 2, "hidden": 16, "intermediate": 16}


def drawn(device, tokens=6, dims=None, **changes):
    case = small_case("experts", THIN | (dims or {}), tokens=tokens, **changes)
    given = draw(KERNELS["experts"].spec, case, device)
    return given, [given[name].requires_grad_() for name in case.grad]


def results(function, given, leaves):
    y = function(*(given[name] for name in KERNELS["experts"].spec.positional))
    return [y, *torch.autograd.grad(y, leaves, torch.ones_like(y))]


def ours(backend="popcorn"):
    return KERNELS["experts"].definition.named(backend).load()


def assert_near(found, expected):
    for value, truth in zip(found, expected, strict=True):
        assert (value - truth).float().norm() <= 0.02 * truth.float().norm()


@pytest.mark.parametrize(("backend", "changes"), [(OURS[0], CLAMPED_GELU), *((each, GPT_OSS) for each in OURS)])
def test_several_tiles_of_rows_and_columns(backend, changes, triton_device):
    case = small_case("experts", THIN | {"experts": 2, "intermediate": 144}, tokens=35, **changes)
    assert_passes("experts", backend, case, triton_device)


@pytest.mark.parametrize(("dtype", "autocast"), [("float16", None), ("float32", "bfloat16")])
def test_odd_widths_in_other_precisions(dtype, autocast, triton_device):
    case = small_case("experts", THIN | {"hidden": 17, "intermediate": 35}, dtype)
    assert_passes("experts", "popcorn", case._replace(autocast=autocast), triton_device)


@pytest.mark.slow
@pytest.mark.parametrize("backend", OURS)
@pytest.mark.parametrize("changes", [{}, GPT_OSS, CLAMPED_GELU, {"grad": False}], ids=str)
def test_every_hazard(backend, changes, triton_device):
    assert_passes("experts", backend, small_case("experts", THIN, **changes), triton_device, thorough=True)


@pytest.mark.parametrize("backend", OURS)
def test_empty_experts_repeated_choices_and_choices_of_no_expert(backend, triton_device):
    given, leaves = drawn(triton_device, 4, **GPT_OSS)
    given["choices"] = torch.tensor([[2, 0], [2, 2], [3, 0], [-1, 2**40]], device=triton_device)
    found = results(ours(backend), given, leaves)
    assert_near(found, results(KERNELS["experts"].reference, given, leaves))
    y, of_x, of_shares, *of_parameters = found
    assert not any(each.any() for each in (y[3], of_x[3], of_shares[3], *(each[1] for each in of_parameters)))


def test_rows_keep_their_order_across_blocks_of_choices(triton_device, monkeypatch):
    from popcorn.backends.popcorn.routed.routing import Routing

    monkeypatch.setattr("popcorn.backends.popcorn.routed.tiles.SORTING", (1, 128, 4))
    choices = torch.tensor([0, 0, 3, 4, 4, 4, 5], device=triton_device)[torch.arange(300) ** 3 % 11 % 7].view(100, 3)
    routing = Routing.of(choices, torch.ones(100, 3, device=triton_device), 5, 1)
    ids, order = choices.flatten().sort(stable=True)
    count = int((ids < 5).sum())
    assert routing.tokens[:count].tolist() == (order[:count] // 3).tolist()
    assert routing.places[order].tolist() == [*range(count), *[-1] * (300 - count)]
    tiles = [(expert, first) for expert, first, end in routing.table.tolist() if first < end]
    assert tiles == list(zip(ids[:count].tolist(), range(count), strict=True))


@pytest.fixture
def launches(triton_device, monkeypatch):
    """Each product's name and tensors. No kernel runs."""
    from popcorn.backends.popcorn.routed import product_kernels, routing_kernels

    made = []
    for name in ("gated", "plain", "ungated", "outer"):
        kernel = getattr(product_kernels, name)
        monkeypatch.setattr(kernel, "launch", lambda *given, name=name: made.append((name, given)))
    for name in ("sort", "combine", "share_gradient"):
        monkeypatch.setattr(getattr(routing_kernels, name), "launch", lambda *given: None)
    return made


def test_a_transposed_weight_is_not_copied_and_its_gradient_is_laid_out_alike(launches, triton_device):
    given, leaves = drawn(triton_device, interleaved=True)
    weights, gradients = leaves[2:], results(ours(), given, leaves)[3:]
    assert not any(each.is_contiguous() for each in weights)
    assert [each.stride() for each in gradients] == [each.stride() for each in weights]
    read = [given[4].data_ptr() for name, given in launches if name != "outer"]
    assert read == [weights[which].data_ptr() for which in (0, 1, 1, 0)]


def test_frozen_weights_skip_their_products(launches, triton_device):
    given, leaves = drawn(triton_device)
    for weight in leaves[2:]:
        weight.requires_grad_(False)
    results(ours(), given, leaves[:2])
    assert [name for name, _ in launches] == ["gated", "plain", "ungated", "plain"]
