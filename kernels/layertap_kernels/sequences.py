"""Search and compare long runs of numbers."""

import numpy as np

from .arrays import Ints
from .jit import kernel


def count_up_to(ordered: Ints, values: Ints) -> Ints:
    """How many of `ordered` are at most each value. As `np.searchsorted`, but in linear time if those are in order."""
    flat = np.ascontiguousarray(values, np.int64).ravel()
    _count_up_to(np.ascontiguousarray(ordered, np.int64), flat, counts := np.empty(len(flat), np.int64))
    return counts.reshape(np.shape(values))


def first_copies(values: Ints, offsets: Ints) -> Ints:
    """For each of the runs that `offsets` mark, the first that has the same values."""
    slots = np.full(2 << len(offsets).bit_length(), -1)
    _first_copies(values, offsets, slots, firsts := np.empty(len(offsets) - 1, np.int64))
    return firsts


@kernel
def _count_up_to(ordered: Ints, values: Ints, counts: Ints) -> None:
    """Gallops on from the last answer."""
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
        while slots[slot] >= 0 and not _are_alike(values, offsets, slots[slot], run):
            slot = (slot + 1) & (len(slots) - 1)
        if slots[slot] < 0:
            slots[slot] = run
        firsts[run] = slots[slot]


@kernel
def _are_alike(values: Ints, offsets: Ints, one: int, other: int) -> bool:
    length, alike = offsets[one + 1] - offsets[one], 0
    if length != offsets[other + 1] - offsets[other]:
        return False
    while alike < length and values[offsets[one] + alike] == values[offsets[other] + alike]:
        alike += 1
    return bool(alike == length)
