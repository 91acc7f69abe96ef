"""Layer normalisation, and RMS normalisation."""

import numpy as np

from .arrays import Floats
from .jit import kernel
from .program import Array, Program, Share, own_range
from .simd import LANES, fma, load, splat, store, total


def normalise(
    program: Program, x: Array, weight: Floats, bias: Floats, width: int, epsilon: float, out: Array, centred: bool
) -> None:
    """Set each row of out to (x - mean) / sqrt(variance + epsilon) * weight + bias. Unless `centred`, the mean is 0.

    All the arrays are padded with zeros beyond `width`, to a multiple of 16.
    """
    if x.shape != out.shape or not width <= x.shape[1] == len(weight) == len(bias) or x.shape[1] % LANES:
        raise ValueError("the rows, the weights and the output differ in shape")
    program.add(_normalise, x, weight, bias, width, np.float32(epsilon), centred, out)


@kernel
def _normalise(
    share: Share, x: Floats, weight: Floats, bias: Floats, width: int, epsilon: np.float32, centred: bool, out: Floats
) -> None:
    whole = width - width % LANES
    for i in range(*own_range(share, len(x), 1)):
        sums = squares = splat(0)
        for j in range(0, width * centred, LANES):
            sums = sums + load(x, (i, j))
        mean = total(sums) / np.float32(width)
        for j in range(0, whole, LANES):
            difference = load(x, (i, j)) - mean
            squares = fma(difference, difference, squares)
        deviations = total(squares)
        for j in range(whole, width):
            deviations += (x[i, j] - mean) * (x[i, j] - mean)
        gain = np.float32(1) / np.sqrt(deviations / np.float32(width) + epsilon)
        for j in range(0, x.shape[1], LANES):
            store(out, (i, j), fma((load(x, (i, j)) - mean) * gain, load(weight, (j,)), load(bias, (j,))))


def normalise_heads(program: Program, x: Array, weight: Floats, heads: int, epsilon: float) -> None:
    """Apply an RMS norm to each head, in place. A head has len(weight) columns, and each row must be contiguous."""
    if heads * len(weight) > x.shape[1] or x.strides[1] != 4:
        raise ValueError("the rows are too short for the heads")
    program.add(_normalise_heads, x, weight, heads, np.float32(epsilon))


@kernel
def _normalise_heads(share: Share, x: Floats, weight: Floats, heads: int, epsilon: np.float32) -> None:
    size = len(weight)
    whole = size & -LANES
    for i in range(*own_range(share, len(x), 1)):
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
