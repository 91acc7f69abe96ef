"""Search, split and copy texts that lie end to end as valid UTF-8.

Text t has the bytes from offsets[t] up to offsets[t + 1].
"""

from collections.abc import Callable

import numpy as np

from .arrays import Bools, Bytes, Ints
from .jit import inlined, kernel
from .ragged import lengths_of, offsets_of

_CODE_POINTS = 0x110000
_STRIDE = 8
"""How many bytes `_gather` copies for a short text."""
SPACE, STARTS, CONTINUES, ALONE, AWKWARD = range(1, 6)
"""The kinds of character for `find_words`.

A `SPACE` is in no word. `STARTS` begins or continues a word, `CONTINUES` can only continue one, and `ALONE` is a word
by itself. An `AWKWARD` character cannot be judged without its neighbours.
"""
WILD, TAME, MARK = range(1, 4)
"""The kinds of character for `split_at_spaces`.

A text may be cut at a space between two `TAME` characters, and not beside a `WILD` one. A `MARK` is a combining mark,
which counts as the character before it does.
"""


class Kinds:
    """A table of each code point's kind, a number from 1. `classify` is called only for code points that occur."""

    def __init__(self, classify: Callable[[str], int]) -> None:
        self._classify, self.table = classify, np.zeros(_CODE_POINTS, np.uint8)

    def table_for(self, data: Bytes) -> Bytes:
        """Return the table, after filling it in for every code point in `data`."""
        if not self.table[0x7F]:
            self.table[:0x80] = [self._classify(chr(point)) for point in range(0x80)]
        beyond_ascii = data[data >= 0x80]
        if not len(beyond_ascii):
            return self.table
        unseen = np.zeros(_CODE_POINTS, bool)
        if _mark_unseen(beyond_ascii, self.table, unseen):
            for point in np.flatnonzero(unseen).tolist():
                self.table[point] = self._classify(chr(point))
        return self.table


def find_words(data: Bytes, offsets: Ints, kinds: Bytes) -> tuple[Ints, Ints, Bools]:
    """Return each text's number of words, the words' spans in code points, and which texts `kinds` cannot decide.

    A word is one character that stands `ALONE`, or a run of characters that start or continue a word.
    """
    counts = np.zeros(len(offsets) - 1, np.int64)
    undecided = np.zeros(len(offsets) - 1, bool)
    spans = np.empty((len(data), 2), np.int64)
    _find_words(data, offsets, kinds, counts, spans, undecided)
    return counts, spans[: counts.sum()], undecided


def split_at_spaces(data: Bytes, offsets: Ints, kinds: Bytes) -> tuple[Ints, Ints, Ints]:
    """Cut the texts into words, before each space that lies between two `TAME` characters. Marks may follow the first.

    A text stays whole unless it begins with a tame character, perhaps after spaces. Returns each text's number of
    words, which is at least one; the words' offsets in `data`; and the code point in its text at which each starts.
    """
    counts = np.ones(len(offsets) - 1, np.int64)
    bounds, starts = np.empty((2, len(data) // 2 + len(offsets)), np.int64)
    total = _split_at_spaces(data, offsets, kinds, counts, bounds, starts)
    return counts, bounds[: total + 1], starts[:total]


def byte_places(data: Bytes, offsets: Ints, texts: Ints, points: Ints) -> Ints:
    """Return the offset in `data` of code point number points[i] of text texts[i]. Sorted queries are quickest."""
    is_ascii = lengths_of((data >= 0x80).nonzero()[0].searchsorted(offsets)) == 0
    places = np.empty(len(points), np.int64)
    _byte_places(data, offsets, is_ascii, texts, points, places)
    return places


def contains(data: Bytes, text: str) -> bool:
    """Return whether `text` occurs in `data`. This releases the GIL, and is several times as fast as `in`."""
    # Lower-case letters are common, so the search begins with another byte if there is one.
    (place, byte), *others = sorted(enumerate(text.encode()), key=lambda pair: chr(pair[1]).islower())
    possible_starts = max(0, len(data) - len(others))
    starts = np.flatnonzero(data[place : place + possible_starts] == byte)
    for place, byte in others:
        starts = starts[data[starts + place] == byte]
    return bool(len(starts))


def gather(data: Bytes, starts: Ints, stops: Ints) -> tuple[Bytes, Ints]:
    """Copy the byte ranges from `starts` to `stops` end to end, and return the copy and its offsets."""
    offsets = offsets_of(stops - starts)
    out = np.empty(offsets[-1] + _STRIDE, np.uint8)
    _gather(data, np.ascontiguousarray(starts), offsets, out)
    return out[:-_STRIDE], offsets


@inlined
def point_at(data: Bytes, at: int) -> tuple[int, int]:
    """Return the code point that starts at byte `at`, and the offset of the next one."""
    lead = np.int64(data[at])
    if lead < 0x80:
        return int(lead), at + 1
    size = 2 + (lead >= 0xE0) + (lead >= 0xF0)
    point = lead & (0x7F >> size)
    for byte in range(1, size):
        point = point << 6 | data[at + byte] & 0x3F
    return int(point), int(at + size)


@kernel
def _mark_unseen(data: Bytes, table: Bytes, unseen: Bools) -> bool:
    """Mark the code points of `data` that `table` lacks, and return whether there are any."""
    at, found = 0, False
    while at < len(data):
        point, at = point_at(data, at)
        if not table[point]:
            unseen[point] = found = True
    return found


@kernel
def _find_words(data: Bytes, offsets: Ints, kinds: Bytes, counts: Ints, spans: Ints, undecided: Bools) -> None:
    word = 0
    for text in range(len(counts)):
        at, place = offsets[text], 0  # The position in bytes, and in the text's code points.
        first = word
        inside = False
        while at < offsets[text + 1]:
            point, at = point_at(data, at)
            kind, place = kinds[point], place + 1
            if inside and kind in (STARTS, CONTINUES):
                spans[word - 1, 1] = place
                continue
            inside = kind == STARTS
            if kind in (STARTS, ALONE):
                spans[word, 0], spans[word, 1] = place - 1, place
                word += 1
            elif kind != SPACE:
                undecided[text] = True
        counts[text] = word - first


@kernel
def _split_at_spaces(data: Bytes, offsets: Ints, kinds: Bytes, counts: Ints, bounds: Ints, starts: Ints) -> int:
    word = 0
    for text in range(len(counts)):
        at, end = offsets[text], offsets[text + 1]
        place = 0
        tame = False
        bounds[word], starts[word] = at, 0
        word += 1
        while at < end and data[at] == 32:
            at, place = at + 1, place + 1
        if at == end or kinds[point_at(data, at)[0]] != TAME:
            continue
        while at < end:
            point, following = point_at(data, at)
            if point == 32 and tame and following < end and kinds[point_at(data, following)[0]] == TAME:
                bounds[word], starts[word] = at, place
                word += 1
                counts[text] += 1
            tame = kinds[point] == TAME or (tame and kinds[point] == MARK)
            at, place = following, place + 1
    bounds[word] = offsets[-1]
    return word


@kernel
def _byte_places(data: Bytes, offsets: Ints, is_ascii: Bools, texts: Ints, points: Ints, places: Ints) -> None:
    text = at = place = -1
    for i in range(len(points)):
        if is_ascii[texts[i]]:
            places[i] = offsets[texts[i]] + points[i]
            continue
        if texts[i] != text or points[i] < place:
            text, at, place = texts[i], offsets[texts[i]], 0
        while place < points[i] and at < len(data):
            at, place = point_at(data, at)[1], place + 1
        places[i] = at


@kernel
def _gather(data: Bytes, starts: Ints, offsets: Ints, out: Bytes) -> None:
    """Copy each range. A short one is copied as `_STRIDE` bytes, which spares a branch on its exact length.

    The next range overwrites the excess.
    """
    for text in range(len(starts)):
        source, target, length = data[starts[text] :], out[offsets[text] :], offsets[text + 1] - offsets[text]
        if length <= _STRIDE <= len(source):
            for at in range(_STRIDE):
                target[at] = source[at]
        else:
            for at in range(length):
                target[at] = source[at]
