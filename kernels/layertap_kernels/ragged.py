"""Build and search ragged arrays, in which many runs of values lie end to end and offsets say where each starts."""

import numpy as np
from numpy.typing import ArrayLike

from .arrays import Bools, Ints
from .jit import kernel, subroutine


def offsets_of(lengths: ArrayLike) -> Ints:
    """Return where each run starts, and then the total length: [2, 0, 3] -> [0, 2, 2, 5]."""
    lengths = np.asarray(lengths, np.int64).ravel()
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.add.accumulate(lengths, out=offsets[1:])
    return offsets


def lengths_of(offsets: Ints) -> Ints:
    """Return the length of each run: [0, 2, 2, 5] -> [2, 0, 3]. This is `np.diff`, without its slow preamble."""
    return offsets[1:] - offsets[:-1]


def group_bounds(keys: Ints) -> Ints:
    """Return where each run of equal keys starts, and then the number of keys: [4, 4, 7] -> [0, 2, 3]."""
    is_bound = np.empty(len(keys) + 1, bool)
    is_bound[0] = is_bound[-1] = True
    np.not_equal(keys[1:], keys[:-1], out=is_bound[1:-1])
    return is_bound.nonzero()[0]


def owners(lengths: Ints) -> Ints:
    """Return the run that each element belongs to: [2, 0, 3] -> [0, 0, 2, 2, 2]."""
    return _runs(np.arange(len(lengths)), lengths, 0)


def places(lengths: Ints) -> Ints:
    """Return each element's position within its run: [2, 0, 3] -> [0, 1, 0, 1, 2]."""
    return ranges(np.zeros(len(lengths), np.int64), lengths)


def ranges(starts: Ints, lengths: Ints) -> Ints:
    """Concatenate the ranges with these starts and lengths: [10, 5, 7], [2, 0, 3] -> [10, 11, 7, 8, 9]."""
    return _runs(starts, lengths, 1)


def covered(starts: Ints, stops: Ints, length: int) -> Bools:
    """Return whether each index below `length` lies in any of the ranges."""
    opened = np.bincount(starts, minlength=length + 1) - np.bincount(stops, minlength=length + 1)
    return np.cumsum(opened)[:length] > 0


def _runs(starts: Ints, lengths: Ints, step: int) -> Ints:
    starts, lengths = np.ascontiguousarray(starts, np.int64), np.ascontiguousarray(lengths, np.int64)
    if starts.shape != lengths.shape or (total := _total(lengths)) < 0:
        raise ValueError("each run needs a start, and a length that is not negative")
    out = np.empty(total + 1, np.int64)  # an empty last run writes one element past the end
    _fill_runs(starts, lengths, step, out)
    return out[:-1]


@kernel
def _total(lengths: Ints) -> int:
    """Return the sum of the lengths, or -1 if any is negative."""
    total = signs = 0
    for run in range(len(lengths)):
        total += lengths[run]
        signs |= lengths[run]
    return -1 if signs < 0 else total


@kernel
def _fill_runs(starts: Ints, lengths: Ints, step: int, out: Ints) -> None:
    at = 0
    for run in range(len(lengths)):
        out[at] = starts[run]  # most runs have one element; if this one is empty, the next overwrites it
        for place in range(1, lengths[run]):
            out[at + place] = starts[run] + step * place
        at += lengths[run]


def count_up_to(ordered: Ints, values: Ints) -> Ints:
    """Return how many elements of `ordered` are at most each value.

    This equals `np.searchsorted(ordered, values, "right")`, but takes linear time if the values are sorted too.
    """
    flat = np.ascontiguousarray(values, np.int64).ravel()
    counts = np.empty(len(flat), np.int64)
    _count_up_to(np.ascontiguousarray(ordered, np.int64), flat, counts)
    return counts.reshape(values.shape)


def first_copies(values: Ints, offsets: Ints) -> Ints:
    """For each run that `offsets` marks in `values`, return the index of the first run that has the same values."""
    slots = np.full(2 << len(offsets).bit_length(), -1)
    firsts = np.empty(len(offsets) - 1, np.int64)
    _first_copies(values, offsets, slots, firsts)
    return firsts


@kernel
def _count_up_to(ordered: Ints, values: Ints, counts: Ints) -> None:
    """Find each count by an exponential search that starts from the count before it."""
    low = 0
    for i, value in enumerate(values):
        low = 0 if low and ordered[low - 1] > value else low
        low += low < len(ordered) and ordered[low] <= value
        high, step = low, 1
        while high < len(ordered) and ordered[high] <= value:
            low, high, step = high + 1, high + step, 2 * step
        high = min(high, len(ordered))
        while low < high:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if ordered[middle] <= value else (low, middle)
        counts[i] = low


@kernel
def _first_copies(values: Ints, offsets: Ints, slots: Ints, firsts: Ints) -> None:
    """`slots` is a hash table with linear probing."""
    for run in range(len(firsts)):
        code = np.uint64(0)
        for at in range(offsets[run], offsets[run + 1]):
            code = (code + np.uint64(values[at] + 1)) * np.uint64(0x9E3779B97F4A7C15)
            code ^= code >> np.uint64(32)
        slot = np.int64(code) & (len(slots) - 1)
        while slots[slot] >= 0 and not _are_equal(values, offsets, slots[slot], run):
            slot = (slot + 1) & (len(slots) - 1)
        if slots[slot] < 0:
            slots[slot] = run
        firsts[run] = slots[slot]


@subroutine
def _are_equal(values: Ints, offsets: Ints, one: int, other: int) -> bool:
    length, matched = offsets[one + 1] - offsets[one], 0
    if length != offsets[other + 1] - offsets[other]:
        return False
    while matched < length and values[offsets[one] + matched] == values[offsets[other] + matched]:
        matched += 1
    return bool(matched == length)
