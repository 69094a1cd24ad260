"""The recipe's scales and rounding, inside a kernel. A pointer to float8 says which format is meant."""

import triton
import triton.language as tl

from popcorn.backends.popcorn.language import INTERPRETED

SMALLEST_SCALE = tl.constexpr(2.0**-126)
E4M3_CEILING = tl.constexpr(2.0**8)
E5M2_CEILING = tl.constexpr(2.0**15)


@triton.jit
def in_bfloat16(values: tl.tensor) -> tl.tensor:
    """Rounded to it, as float32. The interpreter would truncate."""
    if values.dtype == tl.bfloat16:
        result = values.to(tl.float32)
    elif INTERPRETED:
        bits = values.to(tl.float32).to(tl.uint32, bitcast=True)
        result = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 << 16).to(tl.float32, bitcast=True)
    else:
        result = values.to(tl.float32).to(tl.bfloat16).to(tl.float32)
    return result


@triton.jit
def exponents(values: tl.tensor) -> tl.tensor:
    """As integers they compare like magnitudes, and a maximum of them does not skip a NaN."""
    return values.to(tl.int32, bitcast=True) & 0x7F800000


@triton.jit
def row_exponents(values: tl.tensor) -> tl.tensor:
    return tl.max(exponents(values), 1)[:, None]


@triton.jit
def scales_for(exponent: tl.tensor, pointer: tl.tensor) -> tl.tensor:
    ceiling: tl.constexpr = E4M3_CEILING if pointer.dtype.element_ty == tl.float8e4nv else E5M2_CEILING
    return tl.maximum(exponent.to(tl.float32, bitcast=True) * (2 / ceiling), SMALLEST_SCALE)


@triton.jit
def inverse(scales: tl.tensor) -> tl.tensor:
    """Of a power of two, exactly. That of infinity is zero, so that only what is not finite becomes NaN."""
    return tl.maximum(0x7F000000 - scales.to(tl.int32, bitcast=True), 0).to(tl.float32, bitcast=True)


@triton.jit
def _power_of_two(exponent: tl.tensor) -> tl.tensor:
    return ((exponent + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _encoded(values: tl.tensor, MANTISSA: tl.constexpr, LEAST: tl.constexpr, MOST: tl.constexpr) -> tl.tensor:
    size = tl.minimum(tl.abs(values), MOST)
    exponent = tl.maximum((exponents(size) >> 23) - 127, LEAST)
    steps = (size * _power_of_two(MANTISSA - exponent) + 2.0**23).to(tl.int32, bitcast=True) & 0xFF
    code = ((exponent - LEAST) << MANTISSA) + steps + ((values.to(tl.int32, bitcast=True) >> 24) & 0x80)
    return tl.where(values == values, code, 0x7F).to(tl.uint8)


@triton.jit
def _decoded(code: tl.tensor, MANTISSA: tl.constexpr, LEAST: tl.constexpr) -> tl.tensor:
    above = tl.maximum(((code & 0x7F) >> MANTISSA) - 1, 0)
    size = ((code & 0x7F) - (above << MANTISSA)).to(tl.float32) * _power_of_two(above + LEAST - MANTISSA)
    return tl.where((code & 0x7F) == 0x7F, float("nan"), tl.where(code < 0x80, size, -size))


@triton.jit
def to_float8(values: tl.tensor, pointer: tl.tensor) -> tl.tensor:
    """To nearest with ties to even, saturating, as a GPU does. The interpreter does none of that."""
    kind: tl.constexpr = pointer.dtype.element_ty
    if not INTERPRETED:
        result = values.to(kind)
    elif kind == tl.float8e4nv:
        result = _encoded(values, 3, -6, 448.0).to(kind, bitcast=True)
    else:
        result = _encoded(values, 2, -14, 57344.0).to(kind, bitcast=True)
    return result


@triton.jit
def read_bytes(pointer: tl.tensor, mask: tl.tensor) -> tl.tensor:
    as_bytes = pointer.to(tl.pointer_type(tl.uint8))
    return tl.load(as_bytes, mask=mask, other=0).to(pointer.dtype.element_ty, bitcast=True)


@triton.jit
def read_float8(pointer: tl.tensor, mask: tl.tensor) -> tl.tensor:
    values = read_bytes(pointer, mask)
    if not INTERPRETED:
        result = values.to(tl.float32)
    elif values.dtype == tl.float8e4nv:
        result = _decoded(values.to(tl.uint8, bitcast=True).to(tl.int32), 3, -6)
    else:
        result = _decoded(values.to(tl.uint8, bitcast=True).to(tl.int32), 2, -14)
    return result


@triton.jit
def write_float8(pointer: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pointer, to_float8(values, pointer), mask=mask)


@triton.jit
def write_rows(pointer: tl.tensor, scales_at: tl.tensor, values: tl.tensor, mask: tl.tensor, live: tl.tensor) -> None:
    """`values` has whole rows, with zeros where `mask` is false."""
    values = in_bfloat16(values)
    scales = scales_for(row_exponents(values), pointer)
    write_float8(pointer, values * inverse(scales), mask)
    tl.store(scales_at, scales, mask=live)
