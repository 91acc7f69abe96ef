"""Cosine similarity: mean cosines within and between groups of rows, and the rows that are nearest to a query."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .arrays import Bools, Doubles, Floats, Ints, Stored
from .half import as_float32, kernel_view
from .jit import kernel, reduction


def unit_rows(rows: Floats) -> Floats:
    """Return each row divided by its norm. A zero row stays zero."""
    out = np.empty(rows.shape, np.float32)
    _unit_rows(np.ascontiguousarray(rows, np.float32), out)
    return out


def add_rows(rows: Floats, groups: Ints, sums: Doubles) -> None:
    """Add each row to the sum of its group: sums[groups[i]] += rows[i]. Rows with a negative group are skipped."""
    if len(rows) != len(groups) or rows.shape[1] != sums.shape[1] or (len(groups) and groups.max() >= len(sums)):
        raise ValueError("the rows, their groups and the sums do not fit together")
    _add_rows(rows, groups, sums)


class UnitSums:
    """The sum Σu of each group of unit vectors u. It gives exact mean cosines without visiting any pair of rows."""

    def __init__(self, groups: int, width: int) -> None:
        self.sums, self.counts = np.zeros((groups, width)), np.zeros(groups, np.int64)
        self._squares = np.zeros(groups)

    def add(self, units: Floats, groups: Ints) -> None:
        add_rows(units, groups, self.sums)
        kept = groups >= 0
        self.counts += np.bincount(groups[kept], minlength=len(self.counts))
        self._squares += np.bincount(groups[kept], np.vecdot(units, units)[kept], len(self.counts))

    def within(self) -> Doubles:
        """Return each group's mean cosine over its pairs of rows, (‖Σu‖² - Σ‖u‖²) / (n(n - 1)), or NaN if it has no
        pair.
        """
        pairs = np.where(self.counts > 1, self.counts * (self.counts - 1.0), np.nan)
        return np.asarray((np.vecdot(self.sums, self.sums) - self._squares) / pairs)

    def between(self, first: int, second: int) -> float:
        """Return the mean cosine between a row of one group and a row of the other: Σu · Σv / (mn)."""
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


def cosines_with(rows: Stored, query: Floats) -> Floats:
    """Return each row's cosine with the query, or 0 if either is zero. Rows are read once, in their storage type."""
    if rows.shape[1:] != query.shape:
        raise ValueError("the rows and the query differ in width")
    unit = (query / (np.linalg.norm(query.astype(np.float64)) or 1)).astype(np.float32)
    out = np.empty(len(rows), np.float32)
    _cosines_with(kernel_view(np.ascontiguousarray(rows)), unit, out)
    return out


class TopScores:
    """Keeps the `count` highest scores seen so far. Rows must be offered in order, and the earlier row wins a tie."""

    def __init__(self, count: int) -> None:
        self._scores, self._rows = np.full(count, -np.inf, np.float32), np.full(count, -1)

    def offer(self, scores: Floats, first_row: int, allowed: Bools) -> None:
        """Consider the scores of consecutive rows from `first_row` on, skipping those that are not `allowed`."""
        if scores.shape != allowed.shape:
            raise ValueError("each score needs its flag")
        _push(scores, first_row, allowed, self._scores, self._rows)

    def ranked(self) -> tuple[Ints, Floats]:
        """Return the kept rows and their scores, the highest first."""
        order = np.lexsort((self._rows, -self._scores))[: np.count_nonzero(self._rows >= 0)]
        return self._rows[order], self._scores[order]


@reduction
def _cosines_with(rows: NDArray[Any], unit: Floats, out: Floats) -> None:
    for i in range(len(rows)):
        row, product, square = rows[i], np.float32(0), np.float32(0)
        for j in range(len(row)):
            value = as_float32(row[j])
            product += value * unit[j]
            square += value * value
        out[i] = product / np.sqrt(square) if square > 0 else 0


@kernel
def _push(offered: Floats, first_row: int, allowed: Bools, scores: Floats, rows: Ints) -> None:
    """Push the offered scores into `scores` and `rows`, which form a heap with the worst entry on top."""
    for i, score in enumerate(offered):
        if not (score > scores[0] and allowed[i]):
            continue
        at, child = 0, 1
        while child < len(scores):
            other = min(child + 1, len(scores) - 1)
            if scores[other] < scores[child] or (scores[other] == scores[child] and rows[other] > rows[child]):
                child = other
            if scores[child] >= score:
                break
            scores[at], rows[at] = scores[child], rows[child]
            at, child = child, 2 * child + 1
        scores[at], rows[at] = score, first_row + i
