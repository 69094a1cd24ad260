"""How to draw valid values for a tensor argument, and which hard values it may hold."""

import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor


@dataclass(frozen=True)
class Request:
    """The tensor that a domain is asked for."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    dims: Mapping[str, int]
    options: Mapping[str, Any]
    seed: int

    def generator(self, stream: str | None = None) -> torch.Generator:
        """A private generator, so that drawing leaves the user's random state alone."""
        return torch.Generator(self.device).manual_seed(zlib.crc32(f"{stream or self.name}/{self.seed}".encode()))

    def empty(self, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(self.shape, dtype=dtype or self.dtype, device=self.device)


class Domain:
    """Subclass it as a frozen dataclass: its fields are part of the op's fingerprint."""

    usually_frozen: ClassVar[bool] = False
    follows_options: ClassVar[bool] = False
    # Its values describe the other tensors' sizes, so a resized call draws it again.
    follows_dims: ClassVar[bool] = False

    def draw(self, request: Request) -> Tensor:
        raise NotImplementedError

    def hard_values(self, tensor: Tensor, options: Mapping[str, Any]) -> dict[str, Tensor]:
        """Named variants of `tensor`. Those that share a name are tried together; `{name}` is the argument's."""
        return {}

    def silent_value(self, options: Mapping[str, Any]) -> int | None:
        """The value that takes a row out of a reduced result, if there is one."""
        return None

    def varied(self, tensor: Tensor) -> Tensor:
        """Different values of the same shape, on which an implementation can still be run."""
        rolled = tensor.roll([1] * tensor.dim(), list(range(tensor.dim())))
        return rolled * 0.75 if tensor.is_floating_point() and not self.usually_frozen else rolled


def _with_first_zero(tensor: Tensor) -> Tensor:
    changed = tensor.clone(memory_format=torch.contiguous_format)
    changed.view(-1)[: tensor.shape[-1] if tensor.dim() > 1 else 1] = 0
    return changed


@dataclass(frozen=True)
class Activation(Domain):
    """Any real values."""

    std: float = 1.0

    def draw(self, request: Request) -> Tensor:
        return request.empty().normal_(0, self.std, generator=request.generator())

    def hard_values(self, tensor: Tensor, options: Mapping[str, Any]) -> dict[str, Tensor]:
        values = {
            "values near 1e-4": tensor * 1e-4,
            "values around 5": tensor + 5,
            "{name} spread to 300": tensor * 100,
            "some zeros": _with_first_zero(tensor),
        }
        if tensor.dtype.itemsize >= 4:
            values["values around 1000"] = tensor + 1000
        return values


@dataclass(frozen=True)
class Logits(Activation):
    """Scores before a softmax."""

    std: float = 2.0

    def hard_values(self, tensor: Tensor, options: Mapping[str, Any]) -> dict[str, Tensor]:
        width = tensor.shape[-1]
        cliff = 150 * (torch.arange(width, device=tensor.device) >= width // 2).to(tensor.dtype)
        return {
            "logits near 1e4": tensor + 1e4,
            "logits near -1e4": tensor - 1e4,
            "later logits 150 higher": tensor + cliff,
            "later logits 150 lower": tensor - cliff,
            "equal logits": torch.zeros_like(tensor),
        }


@dataclass(frozen=True)
class Parameter(Domain):
    """A learned scale or shift."""

    mean: float = 1.0
    std: float = 0.5

    def draw(self, request: Request) -> Tensor:
        return request.empty().normal_(self.mean, self.std, generator=request.generator())

    def hard_values(self, tensor: Tensor, options: Mapping[str, Any]) -> dict[str, Tensor]:
        return {"some zeros": _with_first_zero(tensor)}


@dataclass(frozen=True)
class Projection(Domain):
    """A matrix that maps unit activations along its last axis to outputs of deviation `gain`."""

    gain: float = 1.0

    def draw(self, request: Request) -> Tensor:
        return request.empty().normal_(0, self.gain / math.sqrt(request.shape[-1]), generator=request.generator())


@dataclass(frozen=True)
class Uniform(Domain):
    """Real values between two bounds."""

    low: float
    high: float

    def draw(self, request: Request) -> Tensor:
        return request.empty().uniform_(self.low, self.high, generator=request.generator())


@dataclass(frozen=True)
class Mask(Domain):
    """Booleans, mostly true."""

    def draw(self, request: Request) -> Tensor:
        return request.empty(torch.float32).uniform_(generator=request.generator()) < 0.75

    def hard_values(self, tensor: Tensor, options: Mapping[str, Any]) -> dict[str, Tensor]:
        return {"everything masked": torch.zeros_like(tensor)}


@dataclass(frozen=True)
class Labels(Domain):
    """Indices below the dimension `classes`. Some hold the value of the option `ignored`, if one is named."""

    classes: str
    ignored: str | None = None
    follows_options: ClassVar[bool] = True

    def draw(self, request: Request) -> Tensor:
        count = request.dims[self.classes]
        labels = request.empty().random_(0, count, generator=request.generator())
        flat = labels.view(-1)
        flat[:1] = count - 1
        flat[2:3] = 0
        flat[3:5] = count // 2
        if self.ignored:
            flat[1::7] = request.options[self.ignored]
        return labels

    def hard_values(self, tensor: Tensor, options: Mapping[str, Any]) -> dict[str, Tensor]:
        if not self.ignored:
            return {}
        ignored = options[self.ignored]
        return {
            "all labels ignored": torch.full_like(tensor, ignored),
            "no label ignored": tensor.masked_fill(tensor == ignored, int(ignored == 0)),
        }

    def silent_value(self, options: Mapping[str, Any]) -> int | None:
        return options[self.ignored] if self.ignored else None


@dataclass(frozen=True)
class Boundaries(Domain):
    """Where each packed sequence starts, then the dimension `total`, where the last one ends."""

    total: str
    follows_dims: ClassVar[bool] = True

    def draw(self, request: Request) -> Tensor:
        lengths = torch.empty(max(request.shape[0] - 1, 0), dtype=torch.float64, device=request.device)
        ends = lengths.uniform_(0.2, 1.8, generator=request.generator()).cumsum(0)
        ends = (ends / ends[-1:] * request.dims[self.total]).round()
        return torch.nn.functional.pad(ends, (1, 0))[: request.shape[0]].to(request.dtype)

    def hard_values(self, tensor: Tensor, options: Mapping[str, Any]) -> dict[str, Tensor]:
        if len(tensor) < 3:
            return {}
        middle = len(tensor) // 2
        return {"an empty sequence": torch.cat((tensor[:middle], tensor[middle - 1 : middle], tensor[middle + 1 :]))}

    def varied(self, tensor: Tensor) -> Tensor:
        return tensor[-1:] - tensor.flip(0)
