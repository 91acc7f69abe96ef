"""Number the distinct words of a corpus as they come, and keep each one's tokens."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .arrays import Bytes, Ints
from .jit import inlined, kernel
from .ragged import offsets_of


class Lexicon:
    """A hash table from words to their tokens, with room for a fixed number of `words`.

    A word at the start of its text has a different entry from the same word elsewhere, since tokenizers may treat it
    differently.
    """

    def __init__(self, words: int) -> None:
        self.room, self.size = words, 0
        self._slots = np.full(1 << words.bit_length() + 1, -1, np.int32)
        self._keys, self._tokens = np.empty(0, np.uint8), np.empty((0, 3), np.int32)
        self._ends = np.zeros((words + 1, 2), np.int64)
        """Row n + 1 has the ends of word n's key and of its tokens.

        A key is the byte 1 for a text's first word or else 0, followed by the word's bytes.
        """

    @property
    def bytes(self) -> int:
        """The memory that the keys and the tokens take."""
        return int(self._ends[self.size, 0] + 12 * self._ends[self.size, 1])

    def number(self, data: Bytes, bounds: Ints, starts: Ints) -> tuple[Ints, Ints]:
        """Return each word's number, and the index at which each new word first occurs.

        Word i is data[bounds[i] : bounds[i + 1]], and starts at starts[i] in its text. Call `learn` with the new words
        next.
        """
        if self.size + len(starts) > self.room:
            raise ValueError("the lexicon may have no room for these words")
        self._keys = _grown(self._keys, self._ends[self.size, 0], len(data) + len(starts))
        numbers, new = np.empty((2, len(starts)), np.int64)
        count = _number(data, bounds, starts, self._slots, self._keys, self._ends, self.size, numbers, new)
        return numbers, new[:count]

    def learn(self, lengths: Ints, ids: Ints, spans: Ints) -> None:
        """Store the new words' tokens: how many each word has, their ids, and their spans within the word."""
        used = self._ends[self.size, 1]
        self._tokens = _grown(self._tokens, used, len(ids))
        self._tokens[used : used + len(ids)] = np.column_stack([ids, spans])
        self._ends[self.size + 1 : self.size + 1 + len(lengths), 1] = used + np.cumsum(lengths)
        self.size += len(lengths)

    def spell(self, numbers: Ints, starts: Ints) -> tuple[Ints, Ints, Ints]:
        """Look up the words' tokens. Other threads may call `learn` meanwhile.

        Returns each word's offset among the tokens, the tokens' ids, and their spans in the text.
        """
        lengths = np.empty_like(numbers)
        _count(numbers, self._ends, lengths)
        offsets = offsets_of(lengths)
        out = np.empty((3, offsets[-1]), np.int64)
        _spell(numbers, starts, self._ends, self._tokens, out)
        return offsets, out[0], out[1:].T


def _grown(array: NDArray[Any], used: int, more: int) -> NDArray[Any]:
    """Return `array`, or a larger copy of its `used` rows if it has no room for `more`."""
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
    """Look up or insert each word in `slots`, a hash table with linear probing. Returns the number of new words."""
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
            out[0, at] = tokens[token, 0]
            out[1, at] = tokens[token, 1] + starts[i]
            out[2, at] = tokens[token, 2] + starts[i]
            at += 1
