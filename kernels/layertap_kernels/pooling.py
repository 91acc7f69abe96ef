"""Pool spans of token vectors into one vector each. A program may also measure and cast them in the same pass."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .arrays import Doubles, Floats, Ints
from .half import INFINITY, narrow_rows
from .jit import kernel
from .moments import Moments, accumulate
from .program import Array, Program, Share, own_range

GROUP_ROWS = 128
"""`finish_rows` gives separate sums for each group of this many rows, so that cores can share it in any way."""
_ROWS_AT_ONCE = 8
SUM_ROWS = 7
"""A group's sums have seven rows. The first four are those of `accumulate`."""
_SHIFT, _NORMS, _OVERFLOWS = range(4, SUM_ROWS)
"""The rows of a group's sums that hold the shift, the sum of the norms, and a count of the casts that overflowed."""


def pool(states: Floats, starts: Ints, stops: Ints, *, maximum: bool = False) -> Floats:
    """Return the mean, or the maximum, of states[starts[i]:stops[i]] for each span i. No span may be empty."""
    if len(starts) != len(stops):
        raise ValueError("the spans' starts and stops differ in number")
    out = np.empty((len(starts), states.shape[1]), np.float32)
    _pool((0, 1), states, starts, stops, maximum, out)
    return out


def pool_rows(program: Program, states: Array, starts: Array, stops: Array, maximum: bool, out: Array) -> None:
    """Like `pool`, as a step. `out` may have fewer columns than `states`."""
    if not starts.shape[0] == stops.shape[0] == out.shape[0] or out.shape[1] > states.shape[1]:
        raise ValueError("the spans, the states and the output differ in shape")
    program.add(_pool, states, starts, stops, maximum, out)


@kernel
def _pool(share: Share, states: Floats, starts: Ints, stops: Ints, maximum: bool, out: Floats) -> None:
    for i in range(*own_range(share, len(starts), 1)):
        if not 0 <= starts[i] < stops[i] <= len(states):
            raise ValueError("a span is empty or lies outside the batch")
        row, first = out[i], states[starts[i]]
        for j in range(len(row)):
            row[j] = first[j]
        for t in range(starts[i] + 1, stops[i]):
            token = states[t]
            for j in range(len(row)):  # a maximum could hide NaN or -inf, so the sum stands in for it then
                total = row[j] + token[j]
                row[j] = max(row[j], token[j]) if maximum and np.isfinite(total) else total
        count = np.float32(stops[i] - starts[i])
        if count > 1 and not maximum:
            for j in range(len(row)):
                row[j] /= count


def finish_rows(
    program: Program, states: Array, starts: Array, stops: Array, maximum: bool, sums: Array, out: Array | None
) -> None:
    """Pool the spans, take the rows' statistics, and write the rows to `out`, which is float32 or float16's bits.

    `sums` is (groups of rows, `SUM_ROWS`, width), and `moments_from` reads it.
    """
    width = sums.shape[2]
    out_fits = out is None or out.shape == (starts.shape[0], width)
    if starts.shape != stops.shape or sums.shape[1] != SUM_ROWS or width > states.shape[1] or not out_fits:
        raise ValueError("the spans, the states and the outputs differ in shape")
    floats, bits = (
        out if out is not None and out.dtype == dtype else np.empty((0, 0), dtype) for dtype in (np.float32, np.uint16)
    )
    (pooled,) = program.scratch(((_ROWS_AT_ONCE, width), np.float32))
    program.add(_finish_rows, states, starts, stops, maximum, pooled, sums, floats, bits, np.arange(_ROWS_AT_ONCE))


@kernel
def _finish_rows(
    share: Share,
    states: Floats,
    starts: Ints,
    stops: Ints,
    maximum: bool,
    pooled: Floats,
    sums: Doubles,
    floats: Floats,
    bits: NDArray[Any],
    in_order: Ints,
) -> None:
    whole: Any = np.int64(0), np.int64(1)  # Numba would compile `_pool` again for literals
    if len(sums) * GROUP_ROWS < len(starts):
        raise IndexError
    begin, end = own_range(share, len(starts), GROUP_ROWS)
    for group in range(begin, end, GROUP_ROWS):
        own = sums[group // GROUP_ROWS]
        _pool(whole, states, starts[:1], stops[:1], maximum, pooled)  # every group is shifted by the first row
        for i in range(SUM_ROWS):
            for j in range(own.shape[1]):
                own[i, j] = pooled[0, j] if i == _SHIFT else 0
        for top in range(group, min(end, group + GROUP_ROWS), len(pooled)):
            bottom = min(end, top + len(pooled))
            rows = floats[top:bottom] if len(floats) else pooled[: bottom - top]
            _pool(whole, states, starts[top:bottom], stops[top:bottom], maximum, rows)
            own[_NORMS, 0] += accumulate(rows, own[_SHIFT], own[0], own[1], own[2], own[3])
            if len(bits):
                own[_OVERFLOWS, 0] += narrow_rows(rows, bits[top:bottom], in_order) >= INFINITY


def moments_from(sums: Doubles, count: int) -> Moments | None:
    """Return the statistics of the `count` rows of `finish_rows`, or None if a row is not finite as it was stored."""
    total = sums.sum(axis=0) if len(sums) > 1 else sums[0]
    norm_sum, overflows = total[_NORMS:, 0].tolist()
    if overflows or not math.isfinite(norm_sum):
        return None
    return Moments.from_sums(count, norm_sum, sums[0, _SHIFT], total[0], total[1], total[2], total[3])
