"""Write vectors as decimal text, for the export formats that hold only text."""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from .arrays import Floats, Ints
from .jit import kernel

_PLACES = 6
_LARGEST = 1e11  # its millionths still fit in an int64
_LONGEST = len("-100000000000.000000,")
_ZERO, _MINUS, _POINT = b"0-."


def decimal_rows(values: Floats, separator: bytes) -> list[bytes]:
    """Return each row as text, with its numbers formatted like `b"%.6f"` and a one-byte `separator` between them."""
    if not np.abs(values).max(initial=0) < _LARGEST:
        return [separator.join(b"%.6f" % value for value in row) for row in values.tolist()]
    out, offsets = np.empty(values.size * _LONGEST, np.uint8), np.zeros(len(values) + 1, np.int64)
    _write(values, ord(separator), out, offsets)
    return [out[start : stop - 1].tobytes() for start, stop in pairwise(offsets.tolist())]


@kernel
def _write(values: Floats, separator: int, out: NDArray[np.uint8], offsets: Ints) -> None:
    at, ten = 0, np.uint64(10)
    for i in range(len(values)):
        for value in values[i]:
            if np.signbit(value):
                out[at] = _MINUS
                at += 1
            rest = np.uint64(np.rint(np.float64(abs(value)) * 10**_PLACES))  # exact, for a float32
            length, limit = _PLACES + 2, np.uint64(10 ** (_PLACES + 1))
            while rest >= limit:
                length, limit = length + 1, limit * ten
            for back in range(length):
                if back == _PLACES:
                    out[at + length - 1 - back] = _POINT
                else:
                    out[at + length - 1 - back] = np.uint64(_ZERO) + rest % ten
                    rest //= ten
            out[at + length] = separator
            at += length + 1
        offsets[i + 1] = at
