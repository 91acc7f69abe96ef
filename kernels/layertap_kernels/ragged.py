"""Ragged arrays: many runs laid end to end, with offsets that say where each starts."""

import numpy as np
from numpy.typing import ArrayLike

from .arrays import Bools, Ints


def offsets_of(lengths: ArrayLike) -> Ints:
    """[2, 0, 3] -> [0, 2, 2, 5]."""
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def owners(lengths: Ints) -> Ints:
    """The run that each element is in: [2, 0, 3] -> [0, 0, 2, 2, 2]."""
    return np.repeat(np.arange(len(lengths)), lengths)


def places(lengths: Ints) -> Ints:
    """Each element's place in its run: [2, 0, 3] -> [0, 1, 0, 1, 2]."""
    offsets = offsets_of(lengths)
    return np.arange(offsets[-1]) - np.repeat(offsets[:-1], lengths)


def ranges(starts: Ints, lengths: Ints) -> Ints:
    """The ranges from each start, end to end: [10, 5, 7], [2, 0, 3] -> [10, 11, 7, 8, 9]."""
    return np.repeat(starts, lengths) + places(lengths)


def covered(starts: Ints, stops: Ints, length: int) -> Bools:
    """Whether each of `length` places lies in any of the ranges."""
    opened = np.bincount(starts, minlength=length + 1) - np.bincount(stops, minlength=length + 1)
    return np.cumsum(opened)[:length] > 0
