"""Layer normalisation, and RMS normalisation."""

import numpy as np

from .arrays import Floats
from .jit import kernel
from .simd import LANES, fma, load, splat, store, total


def normalise(
    x: Floats, weight: Floats, bias: Floats, width: int, epsilon: float, out: Floats, centred: bool = True
) -> None:
    """out = (x - mean) / sqrt(variance + epsilon) * weight + bias, by row. Unless `centred`, the mean is taken as 0.

    All are padded with zeros beyond `width`, to a multiple of 16.
    """
    if x.shape != out.shape or not width <= x.shape[1] == len(weight) == len(bias) or x.shape[1] % LANES:
        raise ValueError("the rows, the weights and the output differ in shape")
    _normalise(x, weight, bias, width, np.float32(epsilon), centred, out)


@kernel
def _normalise(
    x: Floats, weight: Floats, bias: Floats, width: int, epsilon: np.float32, centred: bool, out: Floats
) -> None:
    whole = width - width % LANES
    for i in range(len(x)):
        sums = squares = splat(0)
        for j in range(0, width * centred, LANES):
            sums = sums + load(x, (i, j))
        mean = total(sums) / np.float32(width)
        for j in range(0, whole, LANES):
            moved = load(x, (i, j)) - mean
            squares = fma(moved, moved, squares)
        deviations = total(squares)
        for j in range(whole, width):
            deviations += (x[i, j] - mean) * (x[i, j] - mean)
        gain = np.float32(1) / np.sqrt(deviations / np.float32(width) + epsilon)
        for j in range(0, x.shape[1], LANES):
            store(out, (i, j), fma((load(x, (i, j)) - mean) * gain, load(weight, (j,)), load(bias, (j,))))
