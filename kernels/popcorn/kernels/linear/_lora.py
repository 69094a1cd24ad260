"""What the ops around a low-rank adapter share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from popcorn import Domain, Free, Projection, Sizes, Use
from popcorn.declare.spec import Dims
from popcorn.kernels._precision import common_dtype

SCALE = {"scale": Free(probe=0.7)}
# The products are cuBLAS's, whose paths the widths and the far case reach.
_UNCHECKED = dict.fromkeys(("long", "many", "broad", "wide", "wide-odd", "widest", "huge"))


@dataclass(frozen=True)
class _BaseWeight(Projection):
    usually_frozen: ClassVar[bool] = True


def _adapters(prefixes: Sequence[str]) -> tuple[str, ...]:
    return tuple(prefix + factor for prefix in prefixes for factor in "ab")


def lora_inputs(*prefixes: str) -> dict[str, Domain]:
    weights: dict[str, Domain] = {f"{prefix}weight": _BaseWeight() for prefix in prefixes}
    return weights | dict.fromkeys(_adapters(prefixes), Projection())


def lora_sizes(
    prefixes: Sequence[str],
    model: Dims,
    aligned: Dims,
    odd: Dims,
    variant: Mapping[str, Any] | None = None,
    scratch: tuple[str, ...] = (),
) -> Sizes:
    """PEFT keeps adapters in float32. `variant` is another setting that models call as often as the usual one."""
    projected = ("x", *(name for name, value in (variant or {}).items() if value is True))
    usual = Use({}, _adapters(prefixes), tokens=(1, 2048), mixed_at=("aligned",), projected=("x",))
    other = [usual._replace(changes=variant, tokens=(), projected=projected)] if variant else []
    checks = {"aligned": aligned, "odd": odd, **_UNCHECKED}
    return Sizes(models=[model], checks=checks, scratch=scratch, tokens=(1, 256, 2048), uses=[usual, *other])


def shared_dtype(*tensors: Tensor) -> torch.dtype:
    """`common_dtype`, without a slow promotion for each of many tensors."""
    return common_dtype(*{tensor.dtype: tensor for tensor in tensors}.values())


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A layer makes dozens, and `to` is slow to read its arguments."""
    return tensor if tensor.dtype is dtype else tensor.to(dtype=dtype)


def adapted(
    x: Tensor, projections: Sequence[tuple[Tensor, Tensor, Tensor]], scale: float, dropped: Tensor | None = None
) -> list[Tensor]:
    """Each projection is a weight and its adapter's two factors. As in PEFT, an adapter keeps a wider dtype."""
    dtype = shared_dtype(x, *(weight for weight, _, _ in projections))
    inner = shared_dtype(x, *(factor for _, *factors in projections for factor in factors))
    source = cast(x if dropped is None else dropped, inner)
    x = source if dropped is None and inner is dtype else cast(x, dtype)
    results = []
    for weight, a, b in projections:
        update = F.linear(F.linear(source, cast(a, inner)) * scale, cast(b, inner))
        # The large product comes last, so that a checkpoint's recomputation may stop before it.
        results.append(cast(F.linear(x, cast(weight, dtype)) + update, dtype))
    return results
