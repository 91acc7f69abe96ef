"""Statistics that take one pass over the rows: means, variances, covariances and the mean cosine of all pairs."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from .arrays import Doubles, Floats, Ints
from .jit import kernel, reduction, subroutine


@dataclass(frozen=True, eq=False)
class Moments:
    """Summary statistics of some rows, in float64. `a + b` gives the statistics of the rows of both."""

    count: int
    norm_sum: float
    """The sum of the rows' norms, Σ‖x‖."""
    mean: Doubles
    deviations: Doubles
    """The sum of squared deviations in each dimension, Σ(x - mean)²."""
    unit_sum: Doubles
    """The sum of the unit vectors, Σu, where u = x / ‖x‖, or zero for a zero vector."""
    unit_squares: Doubles
    """The sum of the unit vectors' squares in each dimension, Σu²."""

    @classmethod
    def empty(cls, width: int) -> Self:
        return cls(0, 0.0, *np.zeros((4, width)))

    @classmethod
    def of(cls, rows: Floats) -> Self:
        count, width = rows.shape
        if count == 0:
            return cls.empty(width)
        # Summing differences from the first row keeps a large mean from cancelling a small variance.
        shift = rows[0].astype(np.float64)
        norm_sum, sums = shifted_sums(rows, shift)
        return cls.from_sums(count, norm_sum, shift, *sums)

    @classmethod
    def from_sums(
        cls,
        count: int,
        norm_sum: float,
        shift: Doubles,
        total: Doubles,
        squares: Doubles,
        unit_sum: Doubles,
        unit_squares: Doubles,
    ) -> Self:
        """Make the statistics from sums that were taken elsewhere. `total` is Σ(x - shift), and `squares` is Σ(x -
        shift)².
        """
        if count == 0:
            return cls.empty(len(shift))
        mean, deviations = np.empty((2, len(shift)))
        _centre(count, shift, total, squares, mean, deviations)
        return cls(count, norm_sum, mean, deviations, unit_sum, unit_squares)

    def __add__(self, other: "Moments") -> "Moments":
        """Merge two summaries with the pairwise update of Chan, Golub and LeVeque."""
        if not (self.count and other.count):
            return self if self.count else other
        if self.mean.shape != other.mean.shape:
            raise ValueError("the moments differ in width")
        count, merged = self.count + other.count, np.empty((4, len(self.mean)))
        ours, theirs = ((one.mean, one.deviations, one.unit_sum, one.unit_squares) for one in (self, other))
        _merge(ours, theirs, other.count / count, self.count * other.count / count, merged)
        return Moments(count, self.norm_sum + other.norm_sum, *merged)

    @property
    def std(self) -> Doubles:
        """The population standard deviation of each dimension."""
        return np.sqrt(self.deviations / max(self.count, 1))

    @property
    def inverse_std(self) -> Doubles:
        """1 / std, but zero for a dimension that never varied, so that z-scoring makes that dimension zero."""
        return 1 / np.where((std := self.std) > 0, std, np.inf)

    def rogues(self, count: int) -> Ints:
        """Return the `count` rogue dimensions: those that contribute most to the mean cosine, the largest first."""
        return np.argsort(-self.contributions, kind="stable")[:count]

    @property
    def contributions(self) -> Doubles:
        """Each dimension's part of the mean cosine over all pairs of rows: ((Σu)² - Σu²) / (n(n - 1))."""
        if self.count < 2:
            return np.full_like(self.mean, np.nan)
        return (self.unit_sum**2 - self.unit_squares) / float(self.count * (self.count - 1))


def shifted_sums(rows: Floats, shift: Doubles) -> tuple[float, Doubles]:
    """Return Σ‖x‖, and the four sums that follow `shift` in the arguments of `Moments.from_sums`."""
    sums = np.zeros((4, len(shift)))
    return accumulate(rows, shift, *sums), sums


@kernel
def _centre(count: int, shift: Doubles, total: Doubles, squares: Doubles, mean: Doubles, deviations: Doubles) -> None:
    """Turn shifted sums into means and deviations.

    This and `_merge` are kernels because each of NumPy's small steps would hand the GIL to another thread.
    """
    for j in range(len(mean)):
        mean[j], deviations[j] = shift[j] + total[j] / count, np.maximum(squares[j] - total[j] * total[j] / count, 0)


@kernel
def _merge(ours: tuple[Doubles, ...], theirs: tuple[Doubles, ...], share: float, weight: float, out: Doubles) -> None:
    """Merge two tuples of (mean, deviations, unit_sum, unit_squares) into the four rows of `out`."""
    for j in range(out.shape[1]):
        step = theirs[0][j] - ours[0][j]
        out[0, j], out[1, j] = ours[0][j] + step * share, ours[1][j] + theirs[1][j] + step * step * weight
        out[2, j], out[3, j] = ours[2][j] + theirs[2][j], ours[3][j] + theirs[3][j]


@reduction
def _norm(row: Floats) -> float:
    total = 0.0
    for j in range(len(row)):
        total += np.float64(row[j]) * np.float64(row[j])
    return float(np.sqrt(total))


@subroutine
def _inverse(norm: float) -> float:
    return 1 / norm if norm > 0 else 0.0


@reduction
def accumulate(
    rows: Floats, shift: Doubles, total: Doubles, squares: Doubles, unit_sum: Doubles, unit_squares: Doubles
) -> float:
    """Add Σ(x - shift), Σ(x - shift)², Σu and Σu² to the four arrays. Returns Σ‖x‖."""
    norm_sum = 0.0
    whole = len(rows) - len(rows) % 4
    for i in range(0, whole, 4):  # four rows for each load and store of the sums
        a, b, c, d = rows[i], rows[i + 1], rows[i + 2], rows[i + 3]
        na, nb, nc, nd = _norm(a), _norm(b), _norm(c), _norm(d)
        norm_sum += (na + nb) + (nc + nd)
        ia, ib, ic, id_ = _inverse(na), _inverse(nb), _inverse(nc), _inverse(nd)
        for j in range(len(shift)):
            w, x, y, z = np.float64(a[j]), np.float64(b[j]), np.float64(c[j]), np.float64(d[j])
            p, q, r, s = w - shift[j], x - shift[j], y - shift[j], z - shift[j]
            total[j] += (p + q) + (r + s)
            squares[j] = squares[j] + p * p + q * q + r * r + s * s
            p, q, r, s = w * ia, x * ib, y * ic, z * id_
            unit_sum[j] += (p + q) + (r + s)
            unit_squares[j] = unit_squares[j] + p * p + q * q + r * r + s * s
    for i in range(whole, len(rows)):
        a = rows[i]
        na = _norm(a)
        norm_sum += na
        ia = _inverse(na)
        for j in range(len(shift)):
            p, u = a[j] - shift[j], a[j] * ia
            total[j] += p
            squares[j] += p * p
            unit_sum[j] += u
            unit_squares[j] += u * u
    return norm_sum


class Covariance:
    """The covariance of x with itself, or with y. Each batch is multiplied in float32, and the sums are float64.

    The first batch's mean is subtracted from every row, which keeps a large mean from cancelling a small variance.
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
        """Return the mean of x."""
        return np.asarray(self._shifts[0] + self._sums[0] / self.count)

    def matrix(self) -> Doubles:
        """Return the population covariance."""
        return (self._products - np.outer(self._sums[0], self._sums[-1] / self.count)) / self.count
