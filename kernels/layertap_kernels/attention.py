"""Scaled dot-product attention over a ragged batch, in float32.

Sixteen queries lie side by side in the lanes. So the softmax over keys needs no sum across lanes, and keys and values
are read one number at a time, as they lie.
"""

from typing import Any, NamedTuple

import numpy as np

from .activations import LOG2_E, exp2
from .arrays import Floats, Ints
from .buffers import aligned
from .jit import inlined, kernel, target
from .simd import LANES, at_least, fma, load, prefetch, splat, store, transpose

_ROWS = 6
_WIDE = "+avx512f" in target()[2]
"""Whether there are registers for two vectors of queries. Either way, each lane does the same arithmetic."""
_MARGIN = 2 * LANES

Masks = tuple[Floats, Floats, bool]
"""By how far a query lies after a key: whether it sees it, and what each head adds; and whether that is a bias."""


class Heads(NamedTuple):
    number: int
    group: int
    """So many in a row share a key and a value."""
    size: int
    scale: float
    before: int
    """A query sees the keys from this far before it, up to the next far after it."""
    after: int


def attend(
    query: Floats, key: Floats, value: Floats, offsets: Ints, heads: Heads, bias: Floats | None, out: Floats
) -> None:
    """For each input and each head: out = softmax(query @ key.T * scale + bias) @ value.

    `bias` is (heads, 2 n + 1), by the key's position minus the query's, from -n. n is at least the longest input.
    Rows may lie apart, but a row's values must be adjacent. Work and memory grow with what the queries see.
    """
    lengths, size, matrices = np.diff(offsets), heads.size, (query, key, value, out)
    longest, counts = int(lengths.max()), (heads.number, *[heads.number // heads.group] * 2, heads.number)
    alike = all(
        len(x) == len(out) and x.strides[1] == 4 and n * size <= x.shape[1]
        for x, n in zip(matrices, counts, strict=True)
    )
    biased = bias is None or (len(bias) == heads.number and bias.shape[1] > 2 * longest)
    if not (alike and biased) or offsets[0] != 0 or offsets[-1] != len(out) or (lengths < 0).any():
        raise ValueError("the queries, keys, values, bias and offsets do not go together")
    tokens, padded = longest + _ROWS, -(-(size + _ROWS) // LANES) * LANES
    shapes = (tokens, padded), (tokens, padded), (2 * LANES, padded), (2, padded, LANES), (2, tokens, LANES)
    scratch = tuple(aligned(shape, np.float32) for shape in shapes)
    for array in scratch:
        array.fill(0)  # the lanes that are never used must still not hold slow subnormals
    _attend(query, key, value, offsets, tuple(heads), _masks(heads, bias, longest), scratch, out)
    out[:, heads.number * size :] = 0


def _masks(heads: Heads, bias: Floats | None, longest: int) -> Masks:
    gaps = np.arange(longest + _MARGIN, -longest - _MARGIN - 1, -1)  # backwards, as later queries lie in later lanes
    visible = (-heads.before <= gaps) & (gaps <= heads.after)
    added = np.zeros((1, 1), np.float32) if bias is None else bias.take(gaps + bias.shape[1] // 2, axis=1, mode="clip")
    return (
        visible.astype(np.float32),
        np.where(visible, added * np.float32(LOG2_E), np.float32(-np.inf)),
        bias is not None,
    )


@kernel
def _attend(
    query: Floats,
    key: Floats,
    value: Floats,
    offsets: Ints,
    heads: Any,
    masks: Masks,
    scratch: tuple[Floats, ...],
    out: Floats,
) -> None:
    (keys, values, by_token, by_column, scores), (head_count, group, size, scale, before, after) = scratch, heads
    gain, (visible, added, biased) = np.float32(LOG2_E * scale), masks
    for number in range(len(offsets) - 1):
        start, length = offsets[number], offsets[number + 1] - offsets[number]
        for head in range(head_count):
            first, shared = head * size, head // group * size
            if head % group == 0:
                _copy(key, start, shared, keys, 0, 0, length, size, gain)
                _copy(value, start, shared, values, 0, 0, length, size, np.float32(1))
            for top in range(0, length, 2 * LANES):
                count = min(2 * LANES, length - top)
                low, sides = max(0, top - before), 1 + (count > LANES)
                seen = min(length, top + count + after) - low
                _copy(query, start + top, first, by_token, 0, 0, count, size, np.float32(1))
                for row in range(start + top, start + top + count):  # the processor does not foresee these strides
                    for j in range(size, 2 * size, LANES):
                        prefetch(query, (row, first + j))
                        prefetch(key, (row, shared + j))
                        prefetch(value, (row, shared + j))
                        prefetch(out, (row, first + j))
                for side in range(sides):
                    for j in range(0, size, LANES):
                        transpose(by_token, (side * LANES, j), by_column[side], (j, 0))
                _multiply(keys[low:], seen, by_column[:sides], size, scores)
                for side in range(sides):
                    own = top + side * LANES - low  # the first lane's own key
                    last = min(own + LANES, length - low) - 1
                    clear = (0, 0) if biased else (last - before, own + after + 1)
                    _softmax(scores[side], seen, clear, len(visible) // 2 + own, visible, added[head * biased])
                _multiply(values[low:].T, size, scores[:sides], seen, by_column)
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
def _softmax(scores: Floats, seen: int, clear: tuple[int, int], origin: int, visible: Floats, added: Floats) -> None:
    """Replace each lane's scores by 2**(score - largest), and put 1 / their sums after them.

    Key t's masks start at origin - t. The keys in the `clear` range need none.
    """
    peaks, sums = splat(-np.inf), splat(0)
    for t in range(seen):
        own = load(scores, (t, 0))
        if not clear[0] <= t < clear[1]:
            own = own + load(added, (origin - t,))
            store(scores, (t, 0), own)
        peaks = at_least(peaks, own)
    for t in range(seen):
        weights = exp2(load(scores, (t, 0)) - peaks)
        if not clear[0] <= t < clear[1]:
            weights = weights * load(visible, (origin - t,))
        store(scores, (t, 0), weights)
        sums = sums + weights
    store(scores, (seen, 0), 1 / sums)
