"""What the ops around a matrix product share. Each casts its weights to the dtype of its activations."""

import math
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from popcorn import Domain, Sizes, Use
from popcorn.declare.domains import Request

# No product is as deep as a vocabulary is wide.
NOT_WIDE = dict.fromkeys(("wide", "wide-odd", "widest"))


@dataclass(frozen=True)
class RightFactor(Domain):
    """A matrix that maps unit activations along its first axis to unit outputs."""

    def draw(self, request: Request) -> Tensor:
        return request.empty().normal_(0, 1 / math.sqrt(request.shape[0]), generator=request.generator())


def product_sizes(dims: tuple[str, str], *models: tuple[int, int], uses: tuple[Use, ...] = ()) -> Sizes:
    return Sizes(models=[dict(zip(dims, model, strict=True)) for model in models], checks=NOT_WIDE, uses=uses)


def projected(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))
