"""Score stored rows against one vector, and keep the best."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .arrays import Bools, Floats, Ints, Stored
from .half import as_float32, kernel_view
from .jit import kernel, reduction


def cosines_with(rows: Stored, query: Floats) -> Floats:
    """0 where either is a zero vector. Each row is read once, as it is stored."""
    if rows.shape[1:] != query.shape:
        raise ValueError("the rows and the query differ in width")
    unit = (query / (np.linalg.norm(query.astype(np.float64)) or 1)).astype(np.float32)
    _cosines_with(kernel_view(np.ascontiguousarray(rows)), unit, out := np.empty(len(rows), np.float32))
    return out


class Best:
    """The `count` highest scores so far. Rows must be offered in order, and of equal ones the earlier wins."""

    def __init__(self, count: int) -> None:
        self._scores, self._rows = np.full(count, -np.inf, np.float32), np.full(count, -1)

    def offer(self, scores: Floats, first_row: int, allowed: Bools) -> None:
        if scores.shape != allowed.shape:
            raise ValueError("each score needs its flag")
        _offer(scores, first_row, allowed, self._scores, self._rows)

    def ranked(self) -> tuple[Ints, Floats]:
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
def _offer(offered: Floats, first_row: int, allowed: Bools, scores: Floats, rows: Ints) -> None:
    """They are a heap with the worst on top."""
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
