"""Ragged arrays: many runs laid end to end, with offsets that say where each starts."""

import numpy as np
from numpy.typing import ArrayLike

from .arrays import Bools, Ints
from .jit import kernel


def offsets_of(lengths: ArrayLike) -> Ints:
    """[2, 0, 3] -> [0, 2, 2, 5]."""
    np.cumsum(lengths, dtype=np.int64, out=(offsets := np.zeros(np.size(lengths) + 1, np.int64))[1:])
    return offsets


def owners(lengths: Ints) -> Ints:
    """The run that each element is in: [2, 0, 3] -> [0, 0, 2, 2, 2]."""
    return _runs(np.arange(len(lengths)), lengths, 0)


def places(lengths: Ints) -> Ints:
    """Each element's place in its run: [2, 0, 3] -> [0, 1, 0, 1, 2]."""
    return ranges(np.zeros(len(lengths), np.int64), lengths)


def ranges(starts: Ints, lengths: Ints) -> Ints:
    """The ranges from each start, end to end: [10, 5, 7], [2, 0, 3] -> [10, 11, 7, 8, 9]."""
    return _runs(starts, lengths, 1)


def covered(starts: Ints, stops: Ints, length: int) -> Bools:
    """Whether each of `length` places lies in any of the ranges."""
    opened = np.bincount(starts, minlength=length + 1) - np.bincount(stops, minlength=length + 1)
    return np.cumsum(opened)[:length] > 0


def _runs(starts: Ints, lengths: Ints, step: int) -> Ints:
    starts, lengths = np.ascontiguousarray(starts, np.int64), np.ascontiguousarray(lengths, np.int64)
    if starts.shape != lengths.shape or lengths.min(initial=0) < 0:
        raise ValueError("each run needs a start, and a length that is not negative")
    _fill_runs(starts, lengths, step, out := np.empty(lengths.sum() + 1, np.int64))
    return out[:-1]


@kernel
def _fill_runs(starts: Ints, lengths: Ints, step: int, out: Ints) -> None:
    at = 0
    for run in range(len(lengths)):
        out[at] = starts[run]  # most runs have one element, and the next overwrites that of an empty one
        for place in range(1, lengths[run]):
            out[at + place] = starts[run] + step * place
        at += lengths[run]
