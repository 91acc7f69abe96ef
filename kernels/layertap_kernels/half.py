"""Casts between float32 and float16.

Numba has no float16 on the CPU, so kernels see float16 arrays as uint16 bits. If the processor has instructions for the
conversion, LLVM's `fptrunc` and `fpext` convert eight values at a time. On other processors those two crash, so integer
arithmetic is used instead.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy.typing import NDArray

from .arrays import Floats, Ints, Stored
from .jit import kernel, target

Bits = NDArray[np.uint16]
INFINITY = 0x7C00


def narrow(values: Floats, out: Stored, rows: Ints) -> bool:
    """Set out[rows] = values, rounded to nearest even. Returns whether every stored value is finite."""
    if out.dtype == np.float16:
        return narrow_rows(values, out.view(np.uint16), rows) < INFINITY
    out[rows] = values
    return bool(np.isfinite(values).all())


def widen(values: Stored, out: Floats) -> None:
    """Copy stored vectors of either type into the float32 array `out`."""
    if values.dtype == np.float16:
        _widen(values.view(np.uint16), out)
    else:
        out[:] = values


def kernel_view(values: Stored) -> NDArray[Any]:
    """Return a view of `values` in a type that Numba accepts. A kernel reads its elements with `as_float32`."""
    return values.view(np.uint16) if values.dtype == np.float16 else values


@kernel
def narrow_rows(values: Floats, out: Bits, rows: Ints) -> int:
    """Set out[rows] to the bits of `values` in float16. Returns the bits of the largest magnitude stored."""
    largest = np.uint16(0)
    for i in range(len(values)):
        source, row = values[i], out[rows[i]]
        for j in range(len(source)):
            row[j] = _as_bits(source[j])
        for j in range(len(row)):
            largest = max(largest, np.uint16(row[j] & np.uint16(0x7FFF)))
    return int(largest)


@kernel
def _widen(bits: Bits, out: Floats) -> None:
    for i in range(len(bits)):
        source, row = bits[i], out[i]
        for j in range(len(source)):
            row[j] = as_float32(source[j])


def _converts_in_hardware() -> bool:
    triple, _, features = target()
    return triple.startswith(("aarch64", "arm64")) or "+f16c" in features.split(",")


def _type_as_bits(typing_context: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if _converts_in_hardware():
            return builder.bitcast(builder.fptrunc(arguments[0], ir.HalfType()), ir.IntType(16))
        return context.compile_internal(builder, _bits_in_software, signature, arguments)

    return types.uint16(types.float32), generate


def _type_as_float32(typing_context: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if value == types.float32:
            return arguments[0]
        if _converts_in_hardware():
            return builder.fpext(builder.bitcast(arguments[0], ir.HalfType()), ir.FloatType())
        return context.compile_internal(builder, _float32_in_software, signature, arguments)

    return (types.float32(value), generate) if value in (types.uint16, types.float32) else None


_as_bits = intrinsic(_type_as_bits)
as_float32 = intrinsic(_type_as_float32)
"""Inside a kernel, as_float32(x) is the value of a float32, or of a float16 that is given as uint16 bits."""


def _bits_in_software(value: np.float32) -> np.uint16:
    word = np.int64(np.float32(value).view(np.uint32))
    sign, magnitude = (word >> 16) & 0x8000, word & 0x7FFF_FFFF
    if magnitude > 0x7F80_0000:  # NaN
        return np.uint16(sign | 0x7E00)
    if abs(value) >= 65520:  # halfway from the largest float16 to the next power of two
        return np.uint16(sign | INFINITY)
    if abs(value) < 2.0**-14:  # subnormal: a multiple of 2**-24
        return np.uint16(sign | np.int64(np.rint(abs(value) * 2.0**24)))
    rounded = magnitude + 0x0FFF + ((magnitude >> 13) & 1)  # ties go to the even neighbour
    return np.uint16(sign | ((rounded >> 13) - ((127 - 15) << 10)))


def _float32_in_software(bits: np.uint16) -> np.float32:
    magnitude = np.int64(bits) & 0x7FFF
    if magnitude < 0x0400:
        value = np.float32(magnitude * 2.0**-24)
    else:
        exponent_shift = 255 - 31 if magnitude >= INFINITY else 127 - 15
        value = np.uint32((magnitude << 13) + (exponent_shift << 23)).view(np.float32)
    return -value if bits & 0x8000 else value
