"""A covariance matrix, from one pass over blocks of rows."""

import numpy as np

from .arrays import Doubles, Floats


class Covariance:
    """Of x with itself, or with y. Blocks are multiplied in float32, and summed in float64.

    Rows are measured from the first block's mean, which keeps a large mean from cancelling a small variance.
    """

    def __init__(self) -> None:
        self.count = 0

    def add(self, x: Floats, y: Floats | None = None) -> None:
        if not len(x):
            return
        sides = [x] if y is None else [x, y]
        if not self.count:
            self._shifts = [side.mean(axis=0, dtype=np.float64).astype(np.float32) for side in sides]
            self._sums = [np.zeros(side.shape[1]) for side in sides]
            self._products = np.zeros((x.shape[1], sides[-1].shape[1]))
        sides = [side - shift for side, shift in zip(sides, self._shifts, strict=True)]
        for total, side in zip(self._sums, sides, strict=True):
            total += side.sum(axis=0, dtype=np.float64)
        self._products += sides[0].T @ sides[-1]  # for x alone, NumPy sees the symmetry and does half the work
        self.count += len(x)

    def mean(self) -> Doubles:
        """Of x."""
        return np.asarray(self._shifts[0] + self._sums[0] / self.count)

    def matrix(self) -> Doubles:
        """The population covariance."""
        return (self._products - np.outer(self._sums[0], self._sums[-1] / self.count)) / self.count
