"""Makes arguments for a case, and resizes existing ones."""

from typing import Any

import torch
from torch import Tensor

from popcorn.declare.case import Case, dtype_named
from popcorn.declare.domains import Request
from popcorn.declare.shapes import flat_shape, shape_of
from popcorn.declare.spec import Arguments, Dims, OpSpec, TensorParam
from popcorn.errors import DeclarationError


def draw(spec: OpSpec, case: Case, device: torch.device, seed: int = 0) -> Arguments:
    arguments: dict[str, Any] = {param.name: None for param in spec.tensors} | case.options
    for param in spec.present(case):
        arguments[param.name] = draw_one(spec, param, case, device, seed)
    return arguments


def draw_one(spec: OpSpec, param: TensorParam, case: Case, device: torch.device, seed: int = 0) -> Tensor:
    if param.domain is None:
        raise DeclarationError(
            f"{spec.name}: Popcorn cannot guess valid values for {param.name!r}. Pass your own inputs, or declare "
            f"them: register_kernel(inputs={{{param.name!r}: Labels('<dimension>')}})"
        )
    shape, dtype = shape_of(param.pattern, case.dims), dtype_named(case.dtypes[param.name])
    return param.domain.draw(Request(param.name, shape, dtype, device, case.dims, case.options, seed))


def flatten(spec: OpSpec, arguments: Arguments) -> Arguments:
    """The same arguments with every variadic axis as one dimension."""
    flat = dict(arguments)
    for param in spec.tensors:
        if (tensor := flat[param.name]) is not None:
            flat[param.name] = tensor.reshape(flat_shape(param.pattern, tensor.shape))
    return flat


def resize(spec: OpSpec, arguments: Arguments, dims: Dims) -> Arguments:
    """Arguments of these dims, cut or repeated from the given ones, so that they stay in the op's domain."""
    resized = flatten(spec, arguments)
    for param in spec.tensors:
        if (tensor := resized[param.name]) is None:
            continue
        shape = shape_of(param.pattern, dims)
        if param.domain is not None and param.domain.follows_dims:
            tensor = param.domain.draw(Request(param.name, shape, tensor.dtype, tensor.device, dims, arguments, 0))
        for place, size in enumerate(shape):
            if size != tensor.shape[place]:
                tensor = tensor.index_select(place, torch.arange(size, device=tensor.device) % tensor.shape[place])
        resized[param.name] = tensor.contiguous()
    return resized
