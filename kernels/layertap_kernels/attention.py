"""Scaled dot-product attention over a ragged batch, and rotary embeddings, in float32.

Attention holds sixteen queries side by side in the lanes of a SIMD vector. So the softmax over the keys needs no sum
across lanes, and the keys and values are read one number at a time, without being rearranged.

The keys are taken one block at a time, so that their scores stay in the L1 cache however long the input is. When a
block raises a query's largest score, the sums so far are scaled down to match.
"""

from typing import Any, NamedTuple

import numpy as np

from .activations import LOG2_E, exp2, soft_cap
from .arrays import Bools, Floats, Ints
from .jit import inlined, kernel, subroutine, target
from .program import Array, Program, Share, own_range, strided
from .quantise import Flag
from .simd import LANES, Vector, at_least, fma, load, prefetch, splat, store, transpose

_ROWS = 6
"""How many rows `_multiply` computes at once."""
_HAS_AVX512 = "+avx512f" in target()[2]
"""With AVX-512 there are registers for two vectors of queries. Either way, each lane does the same arithmetic."""
_QUERIES, _KEYS = 2 * LANES, 16 * _ROWS
"""How many queries and keys are in hand at once."""
_MARGIN = 2 * LANES
_LOWEST_SCORE = -3e38
"""A query's largest score starts here. With -inf, a block that is hidden from the query would give NaN."""

_REPLACE = np.False_  # Numba would compile `_multiply` again for a literal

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
    cap: float = 0.0
    """Unless this is zero, each scaled dot product s becomes cap * tanh(s / cap)."""


def attend(
    program: Program,
    query: Array,
    key: Array,
    value: Array,
    offsets: Array,
    longest: int,
    heads: Heads,
    bias: Floats | None,
    out: Array,
    is_wanted: Array | None = None,
) -> None:
    """For each input and each head, set out = softmax(query @ key.T * scale + bias) @ value.

    No input has more than `longest` tokens. `bias` is (heads, 2 n + 1), indexed by the key's position minus the query's
    from -n up, where n is at least `longest`. Each row must be contiguous. Work grows only with what the queries see.

    If `is_wanted` marks some tokens, the other rows of `out` may be left as they are.
    """
    size, key_heads = heads.size, heads.number // heads.group
    head_counts = (query, heads.number), (key, key_heads), (value, key_heads), (out, heads.number)
    rows_fit = all(x.strides[1] == 4 and n * size <= x.shape[1] for x, n in head_counts)
    bias_fits = bias is None or (len(bias) == heads.number and bias.shape[1] > 2 * longest)
    if not (rows_fit and bias_fits):
        raise ValueError("the queries, keys, values and bias do not go together")
    padded = -(-(size + _ROWS) // LANES) * LANES
    shapes = (
        *[(longest + _ROWS, padded)] * 2,  # one head's keys, and its values
        (_QUERIES, padded),  # queries or results, with a row for each token
        *[(2, padded, LANES)] * 2,  # the queries, and their results, with a lane for each token
        (2, _KEYS, LANES),  # the scores
        (2, 2, LANES),  # each query's largest score, and the sum of its weights
    )
    scratch = program.scratch(*((shape, np.float32) for shape in shapes))
    wanted, masks = np.empty(0, bool) if is_wanted is None else is_wanted, _masks(heads, bias, longest)
    program.add(_attend, *map(strided, (query, key, value, out)), offsets, wanted, heads, masks, scratch)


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
    share: Share,
    query: Floats,
    key: Floats,
    value: Floats,
    out: Floats,
    offsets: Ints,
    is_wanted: Bools,
    heads: Any,
    masks: Masks,
    scratch: Any,
) -> None:
    keys, values, by_token = scratch[:3]
    head_count, group, size, scale, before, after, _ = heads
    if offsets[0] != 0 or not offsets[-1] == len(out) == len(query) == len(key) == len(value):
        raise IndexError
    # The parts divide the queries by input, then by head and then by token. The last part goes first, since under a
    # causal mask it has the most work.
    begin, end = own_range((share[1] - 1 - share[0], share[1]), len(out) * head_count, 1)
    _clear(by_token, 0, _QUERIES, 0)  # even unused lanes must not hold subnormals, which are slow
    for number in range(len(offsets) - 1):
        start, length = offsets[number], offsets[number + 1] - offsets[number]
        if not 0 <= length <= len(keys) - _ROWS:
            raise IndexError
        held, held_from, held_to = -1, 0, 0  # the column of the keys and values in hand, and their tokens
        for head in range(head_count):
            first, shared = head * size, head // group * size
            place = start * head_count + head * length
            # A block of queries belongs to the part that holds its first query.
            for top in range(max(0, -((place - begin) // _QUERIES) * _QUERIES), min(length, end - place), _QUERIES):
                count = min(_QUERIES, length - top)
                if len(is_wanted) and not _has_any(is_wanted, start + top, count):
                    continue
                low, high = max(0, top - before), min(length, top + count + after)
                if held != shared or not held_from <= low <= held_to:
                    held, held_from, held_to = shared, low, low
                if high > held_to:
                    gain = np.float32(LOG2_E * scale)  # the softmax then uses powers of two
                    _copy(key, start + held_to, shared, keys, held_to, 0, high - held_to, size, gain)
                    _copy(value, start + held_to, shared, values, held_to, 0, high - held_to, size, np.float32(1))
                    _clear(keys, high, high + _ROWS, 0)
                    _clear(values, held_to, high, size)
                    held_to = high
                _copy(query, start + top, first, by_token, 0, 0, count, size, np.float32(1))
                for row in range(start + top, start + top + count):  # the hardware prefetcher misses these strides
                    for j in range(size, 2 * size, LANES):
                        prefetch(query, (row, first + j))
                        prefetch(key, (row, shared + j))
                        prefetch(value, (row, shared + j))
                        prefetch(out, (row, first + j))
                _attend_queries(top, count, low, high, heads, masks, head, scratch)
                _copy(by_token, 0, 0, out, start + top, first, count, size, np.float32(1))
                if head == 0:
                    _clear(out, start + top, start + top + count, head_count * size)


@subroutine
def _attend_queries(
    top: int, count: int, low: int, high: int, heads: Any, masks: Masks, head: int, scratch: Any
) -> None:
    """Replace `count` queries in `by_token`, from token `top` on, by their results. They see the keys `low` to `high`.

    The queries are taken as one or two `sides` of 16.
    """
    keys, values, by_token, queries, results, scores, running = scratch
    _, _, size, _, before, after, cap = heads
    visible, added, biased = masks
    sides = 1 + (count > LANES)
    for side in range(sides):
        for j in range(0, size, LANES):
            transpose(by_token, (side * LANES, j), queries[side], (j, 0))
        store(running, (side, 0, 0), splat(_LOWEST_SCORE))
        store(running, (side, 1, 0), splat(0))
    for first in range(low, high, _KEYS):
        seen = min(_KEYS, high - first)
        _multiply(keys[first:], seen, queries[:sides], size, scores, _REPLACE)
        for side in range(sides):
            for t in range(seen if cap else 0):
                store(scores, (side, t, 0), soft_cap(load(scores, (side, t, 0)), np.float32(cap * LOG2_E)))
            own = top + side * LANES - first  # the key of the first lane's own token
            last = min(own + LANES, top + count - first) - 1
            unmasked = (0, 0) if biased else (last - before, own + after + 1)
            mask = len(visible) // 2 + own, visible, added[head * biased]
            factors = _softmax(scores[side], seen, unmasked, mask, running[side])
            for j in range(size if first > low else 0):
                store(results, (side, j, 0), load(results, (side, j, 0)) * factors)
        _multiply(values[first:].T, size, scores[:sides], seen, results, first > low)
    for side in range(sides):
        inverse_sums = 1 / load(running, (side, 1, 0))
        for j in range(size):
            store(results, (side, j, 0), load(results, (side, j, 0)) * inverse_sums)
        for j in range(0, size, LANES):
            transpose(results[side], (j, 0), by_token, (side * LANES, j))


@inlined
def _has_any(flags: Bools, first: int, count: int) -> bool:
    found = False
    for i in range(first, first + count):
        found |= flags[i]
    return found


@inlined
def _clear(x: Floats, top: int, bottom: int, left: int) -> None:
    """Set x[top:bottom, left:] to zero."""
    whole = x.shape[1] - ((x.shape[1] - left) & -LANES)
    for i in range(top, bottom):
        for j in range(left, whole):
            x[i, j] = 0
        for j in range(whole, x.shape[1], LANES):
            store(x, (i, j), splat(0))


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
def _multiply(a: Floats, rows: int, panels: Floats, depth: int, out: Floats, adds: Flag) -> None:
    """Set out[p, :rows] to a[:rows, :depth] @ panels[p, :depth], or add that, for one or two panels.

    It may write five extra rows.
    """
    for row in range(0, rows, _ROWS):
        if _HAS_AVX512 and len(panels) == 2:
            _six_rows(a[row:], panels, depth, out, row, 0, True, adds)
        else:
            for p in range(len(panels)):
                _six_rows(a[row:], panels, depth, out, row, p, False, adds)


@inlined
def _six_rows(a: Floats, panels: Floats, depth: int, out: Floats, row: int, p: int, both: bool, adds: Flag) -> None:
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
        store(out, (p, row + i, 0), load(out, (p, row + i, 0)) + sums if adds else sums)
        if both:
            store(out, (1, row + i, 0), load(out, (1, row + i, 0)) + others if adds else others)


@inlined
def _softmax(scores: Floats, seen: int, unmasked: tuple[int, int], mask: Any, running: Floats) -> Vector:
    """Replace each lane's scores by 2**(score - largest), and update its `running` largest score and sum of weights.

    Returns the factor on the sums of earlier blocks. The masks of key t start at index origin - t, and the keys in the
    `unmasked` range are seen by every lane.
    """
    origin, visible, added = mask
    peaks, sums = load(running, (0, 0)), splat(0)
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
    factors = exp2(load(running, (0, 0)) - peaks)
    store(running, (0, 0), peaks)
    store(running, (1, 0), fma(load(running, (1, 0)), factors, sums))
    return factors


def rotate(program: Program, x: Array, positions: Array, cos_sin: Floats, heads: int, size: int) -> None:
    """Rotate columns i and i + n of each head together, in place. Each row must be contiguous.

    `cos_sin` is (2, positions, n), and holds the cosine and the sine of each angle.
    """
    fits = heads * size <= x.shape[1] and 2 * cos_sin.shape[2] <= size and x.strides[1] == cos_sin.strides[2] == 4
    if not fits or positions.shape[0] != x.shape[0]:
        raise ValueError("the rows, their positions and the angles do not go together")
    program.add(_rotate, x, positions, cos_sin, heads, size)


@kernel
def _rotate(share: Share, x: Floats, positions: Ints, cos_sin: Floats, heads: int, size: int) -> None:
    half = cos_sin.shape[2]
    whole = half & -LANES
    for i in range(*own_range(share, len(x), 1)):
        place = positions[i]
        if not 0 <= place < cos_sin.shape[1]:
            raise IndexError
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
