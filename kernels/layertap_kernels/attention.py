"""Scaled dot-product attention over a ragged batch, and rotary embeddings, in float32.

Attention holds sixteen queries side by side in the lanes of a SIMD vector. So the softmax over the keys needs no sum
across lanes, and the keys and values are read one number at a time, without being rearranged.
"""

from typing import Any, NamedTuple

import numpy as np

from .activations import LOG2_E, exp2
from .arrays import Floats, Ints, aligned
from .jit import inlined, kernel, subroutine, target
from .simd import LANES, at_least, fma, load, prefetch, splat, store, transpose

_ROWS = 6
"""How many rows `_multiply` computes at once."""
_HAS_AVX512 = "+avx512f" in target()[2]
"""With AVX-512 there are registers for two vectors of queries. Either way, each lane does the same arithmetic."""
_MARGIN = 2 * LANES

Masks = tuple[Floats, Floats, bool]
"""Tables indexed by how far a query lies after a key.

The first is 1 where the query sees the key, and otherwise 0. The second has what each head adds to the score, which is
-inf for a hidden key. The flag says whether the second holds a relative bias.
"""


class Heads(NamedTuple):
    """The shape of multi-head attention."""

    number: int
    group: int
    """How many consecutive heads share a key and a value."""
    size: int
    """The width of one head."""
    scale: float
    before: int
    """A query sees the keys from `before` tokens before it to `after` tokens after it."""
    after: int


def attend(
    query: Floats,
    key: Floats,
    value: Floats,
    offsets: Ints,
    heads: Heads,
    bias: Floats | None,
    out: Floats,
    wanted: Ints | None = None,
) -> None:
    """For each input and each head, set out = softmax(query @ key.T * scale + bias) @ value.

    `bias` is (heads, 2 n + 1), indexed by the key's position minus the query's from -n up, where n is at least the
    length of the longest input. Each row must be contiguous. Work and memory grow only with what the queries see.
    If `wanted` lists some tokens, the other rows of `out` may be left as they are.
    """
    lengths = np.diff(offsets)
    longest, size = int(lengths.max()), heads.size
    key_heads = heads.number // heads.group
    head_counts = (query, heads.number), (key, key_heads), (value, key_heads), (out, heads.number)
    rows_fit = all(len(x) == len(out) and x.strides[1] == 4 and n * size <= x.shape[1] for x, n in head_counts)
    bias_fits = bias is None or (len(bias) == heads.number and bias.shape[1] > 2 * longest)
    if not (rows_fit and bias_fits) or offsets[0] != 0 or offsets[-1] != len(out) or (lengths < 0).any():
        raise ValueError("the queries, keys, values, bias and offsets do not go together")
    tokens, padded = longest + _ROWS, -(-(size + _ROWS) // LANES) * LANES
    # Room for one head's keys and values, for 32 queries or results by token and by column, and for their scores.
    shapes = (tokens, padded), (tokens, padded), (2 * LANES, padded), (2, padded, LANES), (2, tokens, LANES)
    scratch = tuple(aligned(shape, np.float32) for shape in shapes)
    for array in scratch:
        array.fill(0)  # even unused lanes must not hold subnormals, which are slow
    wanted_before = np.arange(len(out) + 1)
    if wanted is not None:
        wanted_before = np.searchsorted(np.sort(wanted), wanted_before)
    _attend(query, key, value, offsets, wanted_before, tuple(heads), _masks(heads, bias, longest), scratch, out)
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
    wanted_before: Ints,
    heads: Any,
    masks: Masks,
    scratch: tuple[Floats, ...],
    out: Floats,
) -> None:
    keys, values, by_token, by_column, scores = scratch
    head_count, group, size, scale, before, after = heads
    visible, added, biased = masks
    gain = np.float32(LOG2_E * scale)  # the softmax then uses powers of two
    for number in range(len(offsets) - 1):
        start, length = offsets[number], offsets[number + 1] - offsets[number]
        if wanted_before[start + length] == wanted_before[start]:
            continue
        for head in range(head_count):
            first, shared = head * size, head // group * size
            if head % group == 0:
                _copy(key, start, shared, keys, 0, 0, length, size, gain)
                _copy(value, start, shared, values, 0, 0, length, size, np.float32(1))
            # Take up to 32 queries from `top` on, as one or two `sides` of 16. They see `seen` keys from `low` on.
            for top in range(0, length, 2 * LANES):
                count = min(2 * LANES, length - top)
                if wanted_before[start + top + count] == wanted_before[start + top]:
                    continue
                low, sides = max(0, top - before), 1 + (count > LANES)
                seen = min(length, top + count + after) - low
                _copy(query, start + top, first, by_token, 0, 0, count, size, np.float32(1))
                for row in range(start + top, start + top + count):  # the hardware prefetcher misses these strides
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
                    own = top + side * LANES - low  # the key of the first lane's own token
                    last = min(own + LANES, length - low) - 1
                    unmasked = (0, 0) if biased else (last - before, own + after + 1)
                    _softmax(scores[side], seen, unmasked, len(visible) // 2 + own, visible, added[head * biased])
                _multiply(values[low:].T, size, scores[:sides], seen, by_column)
                for side in range(sides):
                    inverse_sums = load(scores, (side, seen, 0))
                    for j in range(size):
                        store(by_column, (side, j, 0), load(by_column, (side, j, 0)) * inverse_sums)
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


@subroutine
def _multiply(a: Floats, rows: int, panels: Floats, depth: int, out: Floats) -> None:
    """Set out[p, :rows] = a[:rows, :depth] @ panels[p, :depth], for one or two panels. It may write five extra rows."""
    for row in range(0, rows, _ROWS):
        if _HAS_AVX512 and len(panels) == 2:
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
def _softmax(scores: Floats, seen: int, unmasked: tuple[int, int], origin: int, visible: Floats, added: Floats) -> None:
    """Replace each lane's scores by 2**(score - largest), and write 1 / their sum in the row after them.

    The masks of key t start at index origin - t. The keys in the `unmasked` range are seen by every lane.
    """
    peaks, sums = splat(-np.inf), splat(0)
    for t in range(seen):
        own = load(scores, (t, 0))
        if not unmasked[0] <= t < unmasked[1]:
            own = own + load(added, (origin - t,))
            store(scores, (t, 0), own)
        peaks = at_least(peaks, own)
    for t in range(seen):
        weights = exp2(load(scores, (t, 0)) - peaks)
        if not unmasked[0] <= t < unmasked[1]:
            weights = weights * load(visible, (origin - t,))
        store(scores, (t, 0), weights)
        sums = sums + weights
    store(scores, (seen, 0), 1 / sums)


def rotate(x: Floats, positions: Ints, cos_sin: Floats, heads: int, size: int) -> None:
    """Rotate columns i and i + n of each head together, in place. Each row must be contiguous.

    `cos_sin` is (2, positions, n), and holds the cosine and the sine of each angle.
    """
    fits = heads * size <= x.shape[1] and 2 * cos_sin.shape[2] <= size and x.strides[1] == cos_sin.strides[2] == 4
    if not fits or len(positions) != len(x) or positions.min() < 0 or positions.max() >= cos_sin.shape[1]:
        raise ValueError("the rows, their positions and the angles do not go together")
    _rotate(x, positions, cos_sin, heads, size)


@kernel
def _rotate(x: Floats, positions: Ints, cos_sin: Floats, heads: int, size: int) -> None:
    half = cos_sin.shape[2]
    whole = half & -LANES
    for i in range(len(x)):
        place = positions[i]
        for first in range(0, heads * size, size):
            for j in range(0, whole, LANES):
                a, b = load(x, (i, first + j)), load(x, (i, first + half + j))
                cos, sin = load(cos_sin, (0, place, j)), load(cos_sin, (1, place, j))
                store(x, (i, first + j), a * cos - b * sin)
                store(x, (i, first + half + j), b * cos + a * sin)
            for j in range(whole, half):
                c, d = x[i, first + j], x[i, first + half + j]
                x[i, first + j] = c * cos_sin[0, place, j] - d * cos_sin[1, place, j]
                x[i, first + half + j] = d * cos_sin[0, place, j] + c * cos_sin[1, place, j]
