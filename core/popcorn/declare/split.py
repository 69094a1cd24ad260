"""An implementation's forward and backward as two functions, so that compiled code never reruns the forward."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from popcorn.declare.spec import Arguments

Names = tuple[str, ...]


class Backward(NamedTuple):
    """`arguments` has the options and the kept inputs. `outputs` has the kept outputs, by position."""

    arguments: Arguments
    outputs: dict[int, Tensor]
    residuals: Sequence[Tensor]
    upstream: Sequence[Tensor]
    needed: Names


class Split(NamedTuple):
    """`forward` and `residuals` take the arguments and the names of those that need a gradient.

    `forward` returns the outputs and the residuals. `residuals` returns empty tensors like them, from shapes alone.
    `keeps` lists the inputs, by name, and the outputs, by position, that `backward` reads.
    `twins` are two inputs that get one and the same gradient. A `traceable` backward is plain torch.
    """

    forward: Callable[[Arguments, Names], tuple[Sequence[Tensor], Sequence[Tensor]]]
    residuals: Callable[[Arguments, Names], Sequence[Tensor]]
    keeps: Callable[[Names], Sequence[str | int]]
    backward: Callable[[Backward], dict[str, Any]]
    twins: Names = ()
    traceable: bool = False
