"""Scaled dot-product attention over a ragged batch, in float32.

Sixteen queries lie side by side in the lanes. So the softmax over keys needs no sum across lanes, and keys and values
are read one number at a time, as they lie.
"""

import numpy as np

from .activations import LOG2_E, exp2
from .arrays import Floats, Ints
from .buffers import aligned
from .jit import inlined, kernel, target
from .simd import LANES, at_least, fma, load, prefetch, splat, store, transpose

_ROWS = 6
_WIDE = "+avx512f" in target()[2]
"""Whether there are registers for two vectors of queries. Either way, each lane does the same arithmetic."""
_VISIBLE = np.triu(np.ones((LANES, LANES), np.float32))
"""In a causal model: by key and query, of the same sixteen tokens."""
_HIDDEN = np.where(_VISIBLE > 0, 0, -np.inf).astype(np.float32)


def attend(
    query: Floats, key: Floats, value: Floats, offsets: Ints, heads: int, size: int, causal: bool, out: Floats
) -> None:
    """For each input and each head of `size` columns: out = softmax(query @ key.T / sqrt(size)) @ value.

    Rows may lie apart, but a row's values must be adjacent.
    """
    lengths, matrices = np.diff(offsets), (query, key, value, out)
    alike = all(x.shape == out.shape and x.strides[1] == 4 for x in matrices) and heads * size <= out.shape[1]
    if not alike or offsets[0] != 0 or offsets[-1] != len(out) or (lengths < 0).any():
        raise ValueError("the queries, keys, values and offsets do not go together")
    tokens, padded = int(lengths.max()) + _ROWS, -(-(size + _ROWS) // LANES) * LANES
    shapes = (tokens, padded), (tokens, padded), (2 * LANES, padded), (2, padded, LANES), (2, tokens, LANES)
    scratch = tuple(aligned(shape, np.float32) for shape in shapes)
    for array in scratch:
        array.fill(0)  # the lanes that are never used must still not hold slow subnormals
    _attend(query, key, value, offsets, heads, size, causal, (_VISIBLE, _HIDDEN), scratch, out)
    out[:, heads * size :] = 0


@kernel
def _attend(
    query: Floats,
    key: Floats,
    value: Floats,
    offsets: Ints,
    heads: int,
    size: int,
    causal: bool,
    masks: tuple[Floats, Floats],
    scratch: tuple[Floats, ...],
    out: Floats,
) -> None:
    keys, values, by_token, by_column, scores = scratch
    gain = np.float32(LOG2_E / np.sqrt(size))
    for number in range(len(offsets) - 1):
        start, length = offsets[number], offsets[number + 1] - offsets[number]
        for first in range(0, heads * size, size):
            _copy(key, start, first, keys, 0, 0, length, size, gain)
            _copy(value, start, first, values, 0, 0, length, size, np.float32(1))
            for top in range(0, length, 2 * LANES):
                count = min(2 * LANES, length - top)
                seen, sides = top + count if causal else length, 1 + (count > LANES)
                _copy(query, start + top, first, by_token, 0, 0, count, size, np.float32(1))
                for row in range(start + top, start + top + count):  # the processor does not foresee these strides
                    for j in range(first + size, first + 2 * size, LANES):
                        prefetch(query, (row, j))
                        prefetch(key, (row, j))
                        prefetch(value, (row, j))
                        prefetch(out, (row, j))
                for side in range(sides):
                    for j in range(0, size, LANES):
                        transpose(by_token, (side * LANES, j), by_column[side], (j, 0))
                _multiply(keys, seen, by_column[:sides], size, scores)
                for side in range(sides):
                    _softmax(scores[side], seen, top + side * LANES if causal else seen, masks)
                _multiply(values.T, size, scores[:sides], seen, by_column)
                for side in range(sides):
                    shares = load(scores, (side, seen, 0))
                    for j in range(size):
                        store(by_column, (side, j, 0), load(by_column, (side, j, 0)) * shares)
                    for j in range(0, size, LANES):
                        transpose(by_column[side], (j, 0), by_token, (side * LANES, j))
                _copy(by_token, 0, 0, out, start + top, first, count, size, np.float32(1))


@inlined
def _copy(
    source: Floats, row: int, column: int, target: Floats, top: int, left: int, rows: int, size: int, factor: np.float32
) -> None:
    whole = size & -LANES
    for i in range(rows):
        for j in range(0, whole, LANES):
            store(target, (top + i, left + j), load(source, (row + i, column + j)) * factor)
        for j in range(whole, size):
            target[top + i, left + j] = source[row + i, column + j] * factor


@kernel
def _multiply(a: Floats, rows: int, panels: Floats, depth: int, out: Floats) -> None:
    """out[p, :rows] = a[:rows, :depth] @ panels[p, :depth], for one panel or two. It may write five rows more."""
    for row in range(0, rows, _ROWS):
        if _WIDE and len(panels) == 2:
            _six_rows(a[row:], panels, depth, out, row, 0, True)
        else:
            for p in range(len(panels)):
                _six_rows(a[row:], panels, depth, out, row, p, False)


@inlined
def _six_rows(a: Floats, panels: Floats, depth: int, out: Floats, row: int, p: int, both: bool) -> None:
    s0 = s1 = s2 = s3 = s4 = s5 = t0 = t1 = t2 = t3 = t4 = t5 = splat(0)
    for k in range(depth):
        a0, a1, a2, a3, a4, a5, b = a[0, k], a[1, k], a[2, k], a[3, k], a[4, k], a[5, k], load(panels, (p, k, 0))
        s0, s1, s2 = fma(a0, b, s0), fma(a1, b, s1), fma(a2, b, s2)
        s3, s4, s5 = fma(a3, b, s3), fma(a4, b, s4), fma(a5, b, s5)
        if both:
            b = load(panels, (1, k, 0))
            t0, t1, t2 = fma(a0, b, t0), fma(a1, b, t1), fma(a2, b, t2)
            t3, t4, t5 = fma(a3, b, t3), fma(a4, b, t4), fma(a5, b, t5)
    for i, (sums, others) in enumerate(((s0, t0), (s1, t1), (s2, t2), (s3, t3), (s4, t4), (s5, t5))):
        store(out, (p, row + i, 0), sums)
        if both:
            store(out, (1, row + i, 0), others)


@inlined
def _softmax(scores: Floats, seen: int, masked: int, masks: tuple[Floats, Floats]) -> None:
    """Replace each lane's scores by 2**(score - largest), and put 1 / their sums after them. Keys from `masked` on
    are hidden from the queries before them."""
    (visible, hidden), last = masks, min(seen, masked + LANES)
    for t in range(masked, last):
        store(scores, (t, 0), load(scores, (t, 0)) + load(hidden, (t - masked, 0)))
    peaks, sums = load(scores, (0, 0)), splat(0)
    for t in range(1, last):
        peaks = at_least(peaks, load(scores, (t, 0)))
    for t in range(last):
        weights = exp2(load(scores, (t, 0)) - peaks)
        if t >= masked:
            weights = weights * load(visible, (t - masked, 0))
        store(scores, (t, 0), weights)
        sums = sums + weights
    for t in range(last, seen):
        store(scores, (t, 0), splat(0))
    store(scores, (seen, 0), 1 / sums)
