"""How far a tensor is from the truth, and how far it may be. Every measure is relative to the truth's own size."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

OWN_ERROR_MULTIPLE = 3.0
# Zeros are 1.0 from any truth, so a budget must stay well below that to mean anything.
LOOSEST_BUDGET = 0.5
_CHUNK = 2**24


class Errors(NamedTuple):
    """`whole` is the L2 error, `worst` that of the worst element, and `bias` the error along the truth itself."""

    whole: float
    worst: float
    bias: float


class Distance(NamedTuple):
    """`independent_rows` counts the rows that carry the truth's energy; rounding averages out over them."""

    errors: Errors
    wrong_nonfinite: int
    independent_rows: float


def roundoff(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps / 2


def accumulator_roundoff(unit: float) -> float:
    return min(unit, roundoff(torch.float32))


def summing_error(unit: float) -> float:
    return 64 * accumulator_roundoff(unit)


def budget(unit: float, rows: float, own: Errors | None, slack: float, extreme: bool) -> Errors:
    """A few roundings of size `unit`, or a small multiple of the error that the reference itself has.

    Extreme values look for overflow and cancellation, which are gross. There correct algorithms differ by many
    roundings, and most at single elements, so only the whole tensor is held, to a wider budget.
    """
    own = own or Errors(0.0, 0.0, 0.0)
    summing = summing_error(unit)
    if extreme:
        whole = max(4 * unit, 64 * summing, 2 * OWN_ERROR_MULTIPLE * own.whole)
        worst = bias = math.inf
    else:
        whole = max(2 * unit + summing, OWN_ERROR_MULTIPLE * own.whole)
        # A maximum varies more between equally good roundings than a sum does.
        worst = max(16 * unit + 8 * summing, 2 * OWN_ERROR_MULTIPLE * own.worst)
        bias = max(unit + summing + whole / math.sqrt(rows), OWN_ERROR_MULTIPLE * own.bias)
    return Errors(max(whole, min(whole * slack, LOOSEST_BUDGET / 2)), worst * slack, bias * slack)


def distance(got: Tensor, truth: Tensor, dtype: torch.dtype, exact_nonfinite: bool, care: Tensor | None) -> Distance:
    """Compares where `care` holds and `dtype` can hold the truth. With `exact_nonfinite`, NaN and inf must match."""
    if truth.numel() == 0:
        return Distance(Errors(0.0, 0.0, 0.0), 0, 1.0)
    info = torch.finfo(dtype)
    # One subnormal step in fp16; elsewhere kernels may flush subnormals to zero.
    unrepresentable = info.tiny * info.eps if dtype == torch.float16 else info.tiny
    width = truth.shape[-1] if truth.dim() else 1
    step = max(1, _CHUNK // width)
    truths = truth.reshape(-1, width).split(step)
    cares = [None] * len(truths) if care is None else care.reshape(-1, width).split(step)
    typical = sum(part.abs().where(part.abs() <= info.max / 2, 0).sum() for part in truths) / truth.numel()

    sums, worsts = [], []
    for value, true, wanted in zip(got.reshape(-1, width).split(step), truths, cares, strict=True):
        value, true = value.double(), true.double()
        usable, finite = true.abs() <= info.max / 2, value.isfinite()
        wrong = usable & ~finite
        if exact_nonfinite:
            wrong |= ~true.isfinite() & (value != true) & ~(value.isnan() & true.isnan())
        usable &= finite
        if wanted is not None:
            usable, wrong = usable & wanted, wrong & wanted
        true = true.where(usable, 0)
        miss = torch.nn.functional.softshrink((value - true).where(usable, 0), unrepresentable)
        size = true.abs()
        scale = size + size.mean(1, keepdim=True).clamp_min(typical)
        worsts.append((miss.abs() / scale).nan_to_num(0.0, math.inf).max())
        energy = true.square().sum(1)
        parts = (miss.square().sum(), (miss * true).sum(), energy.sum(), energy.square().sum(), wrong.sum().double())
        sums.append(torch.stack(parts))
    totals = torch.cat([torch.stack(sums).sum(0), torch.stack(worsts).max()[None]]).tolist()
    squared, along, energy_sum, concentration, wrong_count, worst = totals
    errors = Errors(math.sqrt(_ratio(squared, energy_sum)), worst, _ratio(abs(along), energy_sum))
    rows = energy_sum * energy_sum / concentration if 0 < concentration < math.inf else 1.0
    return Distance(errors, int(wrong_count), max(rows, 1.0))


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole else math.inf if part else 0.0
