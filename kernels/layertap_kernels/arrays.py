"""The array types that kernels take and return, and the allocation of aligned and padded arrays."""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

Bools = NDArray[np.bool_]
Ints = NDArray[np.int64]
Floats = NDArray[np.float32]
Doubles = NDArray[np.float64]
Stored = NDArray[np.float16 | np.float32]
"""Vectors in either of the types that a store may have."""
Bytes = NDArray[np.uint8]
BFLOAT16 = np.dtype(np.uint16)
"""NumPy has no bfloat16, so such weights are held as their bits."""


CACHE_LINE = 64


def aligned(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Like `np.empty`, but the array starts on a cache line."""
    memory = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % CACHE_LINE)


def to_float32(values: NDArray[Any]) -> Floats:
    """Return a contiguous float32 copy of weights of any floating-point type, or of `BFLOAT16`."""
    if values.dtype == BFLOAT16:
        return np.asarray(np.left_shift(values, 16, dtype=np.uint32, order="C").view(np.float32))
    return np.array(values, np.float32, order="C")


def pad_columns(values: Floats, multiple: int) -> Floats:
    """Return `values` as float32, with the last axis padded with zeros to a multiple of `multiple`."""
    if values.shape[-1] % multiple == 0:
        return np.ascontiguousarray(values, np.float32)
    out = np.zeros((*values.shape[:-1], values.shape[-1] + -values.shape[-1] % multiple), np.float32)
    out[..., : values.shape[-1]] = values
    return out


def aligned_copy(values: NDArray[Any]) -> NDArray[Any]:
    out = aligned(values.shape, values.dtype)
    np.copyto(out, values)
    return out
