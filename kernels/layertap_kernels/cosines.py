"""Mean cosines without the pairs: all that they need is each group's sum of unit vectors."""

import numpy as np

from .arrays import Doubles, Floats, Ints
from .jit import kernel, reduction


def unit_rows(rows: Floats) -> Floats:
    """Each row over its length. A zero row stays zero."""
    out = np.empty(rows.shape, np.float32)
    _unit_rows(np.ascontiguousarray(rows, np.float32), out)
    return out


def add_rows(rows: Floats, groups: Ints, sums: Doubles) -> None:
    """sums[groups[i]] += rows[i], but for the rows whose group is negative."""
    if len(rows) != len(groups) or rows.shape[1] != sums.shape[1] or (len(groups) and groups.max() >= len(sums)):
        raise ValueError("the rows, their groups and the sums do not fit together")
    _add_rows(rows, groups, sums)


class UnitSums:
    """Σu for each of some groups of unit vectors u."""

    def __init__(self, groups: int, width: int) -> None:
        self.sums, self.counts = np.zeros((groups, width)), np.zeros(groups, np.int64)
        self._squares = np.zeros(groups)

    def add(self, units: Floats, groups: Ints) -> None:
        add_rows(units, groups, self.sums)
        kept = groups >= 0
        self.counts += np.bincount(groups[kept], minlength=len(self.counts))
        self._squares += np.bincount(groups[kept], np.vecdot(units, units)[kept], len(self.counts))

    def within(self) -> Doubles:
        """Each group's mean cosine over pairs of its rows: (‖Σu‖² - Σ‖u‖²) / (n(n - 1)). NaN without a pair."""
        pairs = np.where(self.counts > 1, self.counts * (self.counts - 1.0), np.nan)
        return np.asarray((np.vecdot(self.sums, self.sums) - self._squares) / pairs)

    def between(self, first: int, second: int) -> float:
        """The mean cosine between a row of one group and a row of the other: Σu · Σv / (mn)."""
        return float(self.sums[first] @ self.sums[second] / self.counts[first] / self.counts[second])


@reduction
def _unit_rows(rows: Floats, out: Floats) -> None:
    for i in range(len(rows)):
        source, row, squares = rows[i], out[i], 0.0
        for j in range(len(source)):
            squares += np.float64(source[j]) * np.float64(source[j])
        inverse = 1 / np.sqrt(squares) if squares > 0 else 0.0
        for j in range(len(source)):
            row[j] = source[j] * inverse


@kernel
def _add_rows(rows: Floats, groups: Ints, sums: Doubles) -> None:
    for i in range(len(rows)):
        if groups[i] >= 0:
            source, total = rows[i], sums[groups[i]]
            for j in range(len(source)):
                total[j] += source[j]
