"""Read any rows of some matrices, as if those were joined, without joining them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic
from numpy.typing import NDArray

from .arrays import Floats, Ints, Stored
from .half import as_float32, kernel_view
from .jit import kernel
from .simd import prefetch

_AHEAD = 2


class Stack:
    def __init__(self, matrices: Sequence[Stored]) -> None:
        self._matrices, like = list(matrices), matrices[0]  # they must outlive their addresses
        if not all(
            one.dtype == like.dtype and one.shape[1] == like.shape[1] and one.flags.c_contiguous for one in matrices
        ):
            raise ValueError("the matrices do not fit together")
        step = like.shape[1] * like.itemsize
        self._addresses = np.concatenate([one.ctypes.data + step * np.arange(len(one)) for one in matrices])

    def take(self, rows: Ints) -> Floats:
        like = self._matrices[0]
        out = np.empty((len(rows), like.shape[1]), np.float32)
        _widen_at(self._addresses[rows], kernel_view(np.empty(0, like.dtype)), out)
        return out


def _type_pointer(typing_context: Any, address: Any, like: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return types.CPointer(like.dtype)(types.int64, like), generate


pointer_to = intrinsic(_type_pointer)
"""pointer_to(address, like) points at elements of the type that the array `like` has."""


@kernel
def _widen_at(addresses: Ints, like: NDArray[Any], out: Floats) -> None:
    """No hardware foresees which row is next, so it is asked for ahead, by its distance from `out`."""
    size, origin = out.shape[1] * like.itemsize, np.int64(out.ctypes.data)
    for i in range(len(addresses)):
        coming = addresses[min(i + _AHEAD, len(addresses) - 1)] - origin
        for offset in range(0, size, 64):
            prefetch(out, (0, (coming + offset) // 4))
        source, row = pointer_to(addresses[i], like), out[i]
        for j in range(len(row)):
            row[j] = as_float32(source[j])
