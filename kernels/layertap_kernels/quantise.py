"""Round rows of float32 to int16, so that no dot product of two rows can overflow int32.

A row is cut into blocks of up to 768 values, and each block gets its own scale. First each group of 64 values is
multiplied by a Hadamard matrix. Doing so to both sides of a product changes nothing, as the matrix is orthogonal, but
it spreads a rogue dimension over its group, so that one huge value no longer coarsens the rest.

The scale is the largest that keeps the block's length within NORM and every value within PEAK.

No sum overflows. Rounding moves each of n <= 768 values by at most 1/2, and so the length by at most sqrt(n)/2 < 14.
The scale comes from a float32 sum of 768 squares, in 16 lanes, so it is too large by at most a factor 1 + 60 * 2**-24,
which adds under 1. Hence every block has a length under NORM + 15 = 46,315, and by Cauchy-Schwarz
|a . w| < 46,315**2 = 2,145,079,225 < 2**31. Partial sums may wrap, as they do in Strassen's products, but arithmetic
modulo 2**32 is exact, so a final sum that fits is right.

No operand overflows. Strassen's operands add two values, and Winograd's form adds two operands: 4 * PEAK < 2**15.

The `fine` precision uses neither of those methods, and moves its sums to float32 after every 16 values. So only each
16 values need to stay within NORM, and each value within int16. That makes the rounding about five times as fine.
"""

import numpy as np
from numpy.typing import NDArray

from .arrays import Floats
from .jit import kernel
from .simd import (
    LANES,
    Vector,
    at_least,
    fma,
    hadamard,
    largest,
    load,
    magnitude,
    prefetch,
    round_to_int16,
    splat,
    store,
    total,
)

GROUP = 4 * LANES
BLOCK = 768
NORM, PEAK = 46_300, 8_191
FINE_BLOCK, FINE_PEAK = 384, 32_766

Flag = bool | np.bool_

_TINY = np.float32(1e-33)  # PEAK over anything smaller would overflow; such rows just get fewer bits


@kernel
def quantise_row(
    x: Floats, row: int, first: int, affine: Floats, rotated: Floats, out: NDArray[np.int16], fine: Flag
) -> np.float32:
    """Quantise len(out) values of x[row] * affine[0] + affine[1], from column `first`. `rotated` is scratch space.

    Returns the scale: two rows' dot product is that of their integers, times both scales. A row that is not finite
    gives zeros and a scale of NaN, so that it spoils its own results and no others.
    """

    def transformed(k: int) -> Vector:  # dividing by 64 first keeps the sums of huge values finite
        return fma(load(x, (row, k)), load(affine, (0, k)), load(affine, (1, k))) * (1 / 64)

    peaks = splat(0)
    for j in range(0, len(out), GROUP):
        a, b = transformed(first + j), transformed(first + j + LANES)
        c, d = transformed(first + j + 2 * LANES), transformed(first + j + 3 * LANES)
        a, b, c, d = a + b, a - b, c + d, c - d
        a, b, c, d = hadamard(a + c), hadamard(b + d), hadamard(a - c), hadamard(b - d)
        store(rotated, (j,), a)
        store(rotated, (j + LANES,), b)
        store(rotated, (j + 2 * LANES,), c)
        store(rotated, (j + 3 * LANES,), d)
        peaks = at_least(peaks, at_least(at_least(magnitude(a), magnitude(b)), at_least(magnitude(c), magnitude(d))))
    gain = np.float32(FINE_PEAK if fine else PEAK) / max(largest(peaks), _TINY)

    squares, longest = splat(0), np.float32(0)
    for j in range(0, len(out), LANES):
        scaled = load(rotated, (j,)) * gain
        squares = fma(scaled, scaled, squares)
        if fine:
            longest = max(longest, total(scaled * scaled))
    length = np.sqrt(total(squares))
    if not np.isfinite(length):
        for j in range(len(out)):
            out[j] = 0
        return np.float32(np.nan)
    if fine:
        length = np.sqrt(longest)
    if length > NORM:
        gain *= np.float32(NORM) / length

    for j in range(0, len(out), LANES):
        store(out, (j,), round_to_int16(load(rotated, (j,)) * gain))
    return np.float32(8) / gain if length > 0 else np.float32(0)  # the matrix over 8 is orthogonal, not over 64


@kernel
def quantise(
    x: Floats, first: int, affine: Floats, rotated: Floats, out: NDArray[np.int16], scales: Floats, fine: Flag
) -> None:
    """Apply `quantise_row` to every row. The result has len(rotated) columns, and `out` may be wider."""
    for row in range(len(x)):
        for j in range(first, first + len(rotated), LANES):
            prefetch(x, (row + 2, j))
        scales[row] = quantise_row(x, row, first, affine, rotated, out[row, : len(rotated)], fine)
