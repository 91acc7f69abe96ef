"""The array types that kernels take and return, and the allocation of aligned and padded arrays."""

import math
import threading
import weakref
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

_free_buffers = threading.local()


def aligned(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Like `np.empty`, but the array starts on a cache line.

    Once the array and its views are gone, this thread reuses its memory. Otherwise the system would take the memory
    back, and the next array would cost a page fault for each of its pages.
    """
    capacity = 1 << (math.prod(shape) * np.dtype(dtype).itemsize + CACHE_LINE).bit_length()
    free = vars(_free_buffers).setdefault(f"blocks_of_{capacity}", [])
    buffer = free.pop() if free else np.empty(capacity, np.uint8).data
    memory = np.frombuffer(buffer, np.uint8)  # the base of every view
    weakref.finalize(memory, free.append, buffer)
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


def read_only(values: NDArray[Any]) -> NDArray[Any]:
    """Mark an array as read-only, as mapped weights are. Numba compiles a kernel again for an array that differs."""
    values.flags.writeable = False
    return values


def aligned_copy(values: NDArray[Any]) -> NDArray[Any]:
    out = aligned(values.shape, values.dtype)
    np.copyto(out, values)
    return out
