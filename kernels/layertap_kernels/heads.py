"""What is done to each head's query and key before attention, in place. A row's values must be adjacent."""

import numpy as np

from .arrays import Floats, Ints
from .jit import kernel
from .simd import LANES, fma, load, splat, store, total


def rotate(x: Floats, positions: Ints, turns: Floats, heads: int, size: int) -> None:
    """Turn columns i and i + n of each head by an angle. `turns` is (2, positions, n): its cosine and its sine."""
    fits = heads * size <= x.shape[1] and 2 * turns.shape[2] <= size and x.strides[1] == turns.strides[2] == 4
    if not fits or len(positions) != len(x) or positions.min() < 0 or positions.max() >= turns.shape[1]:
        raise ValueError("the rows, their positions and the angles do not go together")
    _rotate(x, positions, turns, heads, size)


@kernel
def _rotate(x: Floats, positions: Ints, turns: Floats, heads: int, size: int) -> None:
    half = turns.shape[2]
    whole = half & -LANES
    for i in range(len(x)):
        place = positions[i]
        for first in range(0, heads * size, size):
            for j in range(0, whole, LANES):
                a, b = load(x, (i, first + j)), load(x, (i, first + half + j))
                cos, sin = load(turns, (0, place, j)), load(turns, (1, place, j))
                store(x, (i, first + j), a * cos - b * sin)
                store(x, (i, first + half + j), b * cos + a * sin)
            for j in range(whole, half):
                c, d = x[i, first + j], x[i, first + half + j]
                x[i, first + j] = c * turns[0, place, j] - d * turns[1, place, j]
                x[i, first + half + j] = d * turns[0, place, j] + c * turns[1, place, j]


def normalise_heads(x: Floats, weight: Floats, heads: int, epsilon: float) -> None:
    """Divide each head, of len(weight) columns, by its root mean square, and multiply it by the weight."""
    if heads * len(weight) > x.shape[1] or x.strides[1] != 4:
        raise ValueError("the rows are too short for the heads")
    _normalise_heads(x, weight, heads, np.float32(epsilon))


@kernel
def _normalise_heads(x: Floats, weight: Floats, heads: int, epsilon: np.float32) -> None:
    size = len(weight)
    whole = size & -LANES
    for i in range(len(x)):
        for first in range(0, heads * size, size):
            lanes = splat(0)
            for j in range(first, first + whole, LANES):
                lanes = fma(load(x, (i, j)), load(x, (i, j)), lanes)
            squares = total(lanes)
            for j in range(first + whole, first + size):
                squares += x[i, j] * x[i, j]
            gain = np.float32(1) / np.sqrt(squares / np.float32(size) + epsilon)
            for j in range(0, whole, LANES):
                store(x, (i, first + j), load(x, (i, first + j)) * gain * load(weight, (j,)))
            for j in range(whole, size):
                x[i, first + j] = x[i, first + j] * gain * weight[j]
