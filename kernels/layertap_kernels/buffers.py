"""Arrays laid out as the vector kernels want them."""

import math
import threading
import weakref
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from .arrays import Floats

CACHE_LINE = 64

_spare = threading.local()


def aligned(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """`np.empty`, starting on a cache line.

    Once the array and its views are gone, this thread reuses its memory. The system would take it back, and then
    charge a fault for each page of the next one.
    """
    capacity = 1 << (math.prod(shape) * np.dtype(dtype).itemsize + CACHE_LINE).bit_length()
    spare = vars(_spare).setdefault(f"blocks_of_{capacity}", [])
    block = spare.pop() if spare else np.empty(capacity, np.uint8).data
    memory = np.frombuffer(block, np.uint8)  # the base of every view
    weakref.finalize(memory, spare.append, block)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % CACHE_LINE)


def pad_columns(values: Floats, multiple: int) -> Floats:
    """As float32, with zeros that make the last axis a multiple."""
    if values.shape[-1] % multiple == 0:
        return np.ascontiguousarray(values, np.float32)
    out = np.zeros((*values.shape[:-1], values.shape[-1] + -values.shape[-1] % multiple), np.float32)
    out[..., : values.shape[-1]] = values
    return out


def aligned_copy(values: NDArray[Any]) -> NDArray[Any]:
    np.copyto(out := aligned(values.shape, values.dtype), values)
    return out
