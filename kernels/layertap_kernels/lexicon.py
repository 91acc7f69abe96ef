"""Number distinct words as they come, and keep each one's tokens."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .arrays import Bytes, Ints
from .jit import inlined, kernel
from .ragged import offsets_of


class Lexicon:
    """It has room for so many `words`. A word that starts at 0 in its text is another than one that does not."""

    def __init__(self, words: int) -> None:
        self.room, self.size = words, 0
        self._slots = np.full(1 << words.bit_length() + 1, -1, np.int32)
        self._keys, self._tokens = np.empty(0, np.uint8), np.empty((0, 3), np.int32)
        self._ends = np.zeros((words + 1, 2), np.int64)
        """Of each word's key, and of its tokens. A key is 1 for a first word or else 0, and then its bytes."""

    @property
    def bytes(self) -> int:
        return int(self._ends[self.size, 0] + 12 * self._ends[self.size, 1])

    def number(self, data: Bytes, bounds: Ints, starts: Ints) -> tuple[Ints, Ints]:
        """Each word's number, and the first place of each new one. `learn` must follow, with those."""
        if self.size + len(starts) > self.room:
            raise ValueError("the lexicon may have no room for these words")
        self._keys = _grown(self._keys, self._ends[self.size, 0], len(data) + len(starts))
        numbers, new = np.empty((2, len(starts)), np.int64)
        count = _number(data, bounds, starts, self._slots, self._keys, self._ends, self.size, numbers, new)
        return numbers, new[:count]

    def learn(self, lengths: Ints, ids: Ints, spans: Ints) -> None:
        """The new words' tokens, with their spans in the word."""
        used = self._ends[self.size, 1]
        self._tokens = _grown(self._tokens, used, len(ids))
        self._tokens[used : used + len(ids)] = np.column_stack([ids, spans])
        self._ends[self.size + 1 : self.size + 1 + len(lengths), 1] = used + np.cumsum(lengths)
        self.size += len(lengths)

    def spell(self, numbers: Ints, starts: Ints) -> tuple[Ints, Ints, Ints]:
        """The words' offsets among their tokens, and those tokens' ids and spans. Other threads may learn meanwhile."""
        _count(numbers, self._ends, lengths := np.empty_like(numbers))
        offsets = offsets_of(lengths)
        _spell(numbers, starts, self._ends, self._tokens, out := np.empty((3, offsets[-1]), np.int64))
        return offsets, out[0], out[1:].T


def _grown(array: NDArray[Any], used: int, more: int) -> NDArray[Any]:
    if used + more <= len(array):
        return array
    larger = np.empty((2 * (used + more), *array.shape[1:]), array.dtype)
    larger[:used] = array[:used]
    return larger


@kernel
def _number(
    data: Bytes,
    bounds: Ints,
    starts: Ints,
    slots: NDArray[np.int32],
    keys: Bytes,
    ends: Ints,
    size: int,
    numbers: Ints,
    new: Ints,
) -> int:
    """`slots` is a hash table with linear probing."""
    count = 0
    for i in range(len(numbers)):
        word, is_first = data[bounds[i] : bounds[i + 1]], starts[i] == 0
        code = np.uint64(is_first)
        for byte in word:
            code = (code + byte + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
        slot = np.int64(code >> np.uint64(32)) & (len(slots) - 1)
        while slots[slot] >= 0 and not _is_key(keys[ends[slots[slot], 0] : ends[slots[slot] + 1, 0]], word, is_first):
            slot = (slot + 1) & (len(slots) - 1)
        if slots[slot] < 0:
            key = keys[ends[size + count, 0] :]
            key[0] = is_first
            for at in range(len(word)):
                key[at + 1] = word[at]
            ends[size + count + 1, 0] = ends[size + count, 0] + 1 + len(word)
            slots[slot], new[count] = size + count, i
            count += 1
        numbers[i] = slots[slot]
    return count


@inlined
def _is_key(key: Bytes, word: Bytes, is_first: bool) -> bool:
    if len(key) != len(word) + 1 or key[0] != is_first:
        return False
    at = 0
    while at < len(word) and key[at + 1] == word[at]:
        at += 1
    return at == len(word)


@kernel
def _count(numbers: Ints, ends: Ints, lengths: Ints) -> None:
    for i, number in enumerate(numbers):
        lengths[i] = ends[number + 1, 1] - ends[number, 1]


@kernel
def _spell(numbers: Ints, starts: Ints, ends: Ints, tokens: NDArray[np.int32], out: Ints) -> None:
    at = 0
    for i, number in enumerate(numbers):
        for token in range(ends[number, 1], ends[number + 1, 1]):
            out[0, at], out[1, at], out[2, at] = (
                tokens[token, 0],
                tokens[token, 1] + starts[i],
                tokens[token, 2] + starts[i],
            )
            at += 1
