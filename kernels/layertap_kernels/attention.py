"""Scaled dot-product attention over a ragged batch, in float32."""

import numpy as np

from .activations import LOG2_E, exp2
from .arrays import Floats, Ints
from .buffers import aligned
from .jit import kernel
from .simd import LANES, at_least, fma, largest, load, splat, store, total

_ROWS = 6


def attend(
    query: Floats, key: Floats, value: Floats, offsets: Ints, heads: int, size: int, causal: bool, out: Floats
) -> None:
    """For each input and each head of `size` columns: out = softmax(query @ key.T / sqrt(size)) @ value."""
    lengths = np.diff(offsets)
    alike = query.shape == key.shape == value.shape == out.shape and heads * size <= out.shape[1]
    if not alike or offsets[0] != 0 or offsets[-1] != len(out) or (lengths < 0).any():
        raise ValueError("the queries, keys, values and offsets do not go together")
    keys, columns = -(-int(lengths.max()) // LANES), -(-size // LANES)
    panels = (keys, size, LANES), (columns, keys * LANES, LANES)
    rows = ((_ROWS, width) for width in (size, keys * LANES, columns * LANES))
    scratch = tuple(aligned(shape, np.float32) for shape in (*panels, *rows))
    for array in scratch:
        array.fill(0)  # the lanes that are never used must still not hold slow subnormals
    _attend(query, key, value, offsets, heads, causal, scratch, np.empty(_ROWS, np.float32), out)
    out[:, heads * size :] = 0


@kernel
def _attend(
    query: Floats,
    key: Floats,
    value: Floats,
    offsets: Ints,
    heads: int,
    causal: bool,
    scratch: tuple[Floats, ...],
    shares: Floats,
    out: Floats,
) -> None:
    keys, values, queries, scores, mixed = scratch
    size = queries.shape[1]
    gain = np.float32(LOG2_E / np.sqrt(size))
    for number in range(len(offsets) - 1):
        start, length = offsets[number], offsets[number + 1] - offsets[number]
        for first in range(0, heads * size, size):
            _pack(key[start : start + length], value[start : start + length], first, keys, values)
            for top in range(0, length, _ROWS):
                rows = min(_ROWS, length - top)
                seen = top + rows if causal else length
                for i in range(rows):
                    _scale(query[start + top + i, first : first + size], gain, queries[i])
                _six_rows(queries, keys[: -(-seen // LANES)], size, scores)
                for i in range(rows):
                    shares[i] = _softmax(scores[i], top + i + 1 if causal else length, seen)
                _six_rows(scores, values, seen, mixed)
                for i in range(rows):
                    _scale(mixed[i, :size], shares[i], out[start + top + i, first : first + size])


@kernel
def _pack(key: Floats, value: Floats, first: int, keys: Floats, values: Floats) -> None:
    """Cut one head's key.T and value into panels of 16 columns."""
    size = keys.shape[1]
    whole = size // LANES
    for t in range(len(key)):
        source, panel = key[t, first:], keys[t // LANES]
        for d in range(size):
            panel[d, t % LANES] = source[d]
        for p in range(whole):
            store(values, (p, t, 0), load(value, (t, first + p * LANES)))
        for d in range(size % LANES):
            values[whole, t, d] = value[t, first + whole * LANES + d]


@kernel
def _scale(source: Floats, factor: np.float32, out: Floats) -> None:
    whole = len(source) - len(source) % LANES
    for j in range(0, whole, LANES):
        store(out, (j,), load(source, (j,)) * factor)
    for j in range(whole, len(source)):
        out[j] = source[j] * factor


@kernel
def _six_rows(a: Floats, panels: Floats, depth: int, out: Floats) -> None:
    """out = a[:, :depth] @ the panels side by side, with the sums for six rows and one panel in registers."""
    for p in range(len(panels)):
        s0 = s1 = s2 = s3 = s4 = s5 = splat(0)
        for k in range(depth):
            b = load(panels, (p, k, 0))
            s0, s1, s2 = fma(a[0, k], b, s0), fma(a[1, k], b, s1), fma(a[2, k], b, s2)
            s3, s4, s5 = fma(a[3, k], b, s3), fma(a[4, k], b, s4), fma(a[5, k], b, s5)
        store(out, (0, p * LANES), s0)
        store(out, (1, p * LANES), s1)
        store(out, (2, p * LANES), s2)
        store(out, (3, p * LANES), s3)
        store(out, (4, p * LANES), s4)
        store(out, (5, p * LANES), s5)


@kernel
def _softmax(scores: Floats, visible: int, seen: int) -> np.float32:
    """Replace the visible scores by 2**(score - largest), and the rest of the seen by 0. Returns 1 / their sum."""
    padded = visible + -visible % LANES
    for j in range(visible, padded):
        scores[j] = -np.inf
    peaks = load(scores, (0,))
    for j in range(LANES, padded, LANES):
        peaks = at_least(peaks, load(scores, (j,)))
    peak, sums = largest(peaks), splat(0)
    for j in range(0, padded, LANES):
        weights = exp2(load(scores, (j,)) - peak)
        store(scores, (j,), weights)
        sums = sums + weights
    for j in range(visible, seen):
        scores[j] = 0
    return np.float32(1) / np.float32(total(sums))
