"""Walk texts that lie end to end as valid UTF-8. Text t has the bytes from offsets[t] up to offsets[t + 1]."""

from collections.abc import Callable

import numpy as np

from .arrays import Bools, Bytes, Ints
from .jit import inlined, kernel
from .ragged import offsets_of

_POINTS, _STRIDE = 0x110000, 8
SPACE, STARTS, CONTINUES, ALONE, AWKWARD = range(1, 6)
"""What a character is to a word."""
WILD, TAME, MARK = range(1, 4)
"""What it is to a tokenizer: see `split_at_spaces`."""


class Kinds:
    """A number from 1 for each code point. `classify` is asked only about those that occur."""

    def __init__(self, classify: Callable[[str], int]) -> None:
        self._classify, self.table = classify, np.zeros(_POINTS, np.uint8)

    def table_for(self, data: Bytes) -> Bytes:
        if not self.table[0x7F]:
            self.table[:0x80] = [self._classify(chr(point)) for point in range(0x80)]
        if _mark_unseen(data[data >= 0x80], self.table, unseen := np.zeros(_POINTS, bool)):
            for point in np.flatnonzero(unseen).tolist():
                self.table[point] = self._classify(chr(point))
        return self.table


def find_words(data: Bytes, offsets: Ints, kinds: Bytes) -> tuple[Ints, Ints, Bools]:
    """How many words each text has, their spans in code points, and the texts that `kinds` cannot decide.

    A word is one character that stands `ALONE`, or a run of those that start or continue one.
    """
    counts, undecided = np.zeros(len(offsets) - 1, np.int64), np.zeros(len(offsets) - 1, bool)
    _find_words(data, offsets, kinds, counts, spans := np.empty((len(data), 2), np.int64), undecided)
    return counts, spans[: counts.sum()], undecided


def split_at_spaces(data: Bytes, offsets: Ints, kinds: Bytes) -> tuple[Ints, Ints, Ints]:
    """Cut before each space that lies between two `TAME` characters. Marks may follow the first.

    A text stays whole unless it begins with a tame character, perhaps after spaces. Returns how many chunks each text
    has, which is at least one; the chunks' offsets; and the code point in its text at which each starts.
    """
    counts, (bounds, starts) = (
        np.ones(len(offsets) - 1, np.int64),
        np.empty((2, len(data) // 2 + len(offsets)), np.int64),
    )
    total = _split_at_spaces(data, offsets, kinds, counts, bounds, starts)
    return counts, bounds[: total + 1], starts[:total]


def byte_places(data: Bytes, offsets: Ints, texts: Ints, points: Ints) -> Ints:
    """Where each code point of each of the `texts` starts, in `data`. It is quickest if they come in order."""
    is_plain = np.diff(np.searchsorted(np.flatnonzero(data >= 0x80), offsets)) == 0
    _byte_places(data, offsets, is_plain, texts, points, places := np.empty(len(points), np.int64))
    return places


def contains(data: Bytes, text: str) -> bool:
    """Without the GIL, and several times as fast as `in`. The search begins with a byte that is no small letter."""
    wanted = sorted(enumerate(text.encode()), key=lambda pair: chr(pair[1]).islower())
    (place, byte), length = wanted[0], max(0, len(data) - len(wanted) + 1)
    starts = np.flatnonzero(data[place : place + length] == byte)
    for place, byte in wanted[1:]:
        starts = starts[data[starts + place] == byte]
    return bool(len(starts))


def gather(data: Bytes, starts: Ints, stops: Ints) -> tuple[Bytes, Ints]:
    """Those stretches, as texts."""
    offsets = offsets_of(stops - starts)
    _gather(data, np.ascontiguousarray(starts), offsets, out := np.empty(offsets[-1] + _STRIDE, np.uint8))
    return out[:-_STRIDE], offsets


@inlined
def point_at(data: Bytes, at: int) -> tuple[int, int]:
    """The code point that starts there, and where the next does."""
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
        at, place, first, inside = offsets[text], 0, word, False
        while at < offsets[text + 1]:
            point, at = point_at(data, at)
            kind, place = kinds[point], place + 1
            if inside and kind in (STARTS, CONTINUES):
                spans[word - 1, 1] = place
                continue
            inside = kind == STARTS
            if kind in (STARTS, ALONE):
                spans[word, 0], spans[word, 1], word = place - 1, place, word + 1
            elif kind != SPACE:
                undecided[text] = True
        counts[text] = word - first


@kernel
def _split_at_spaces(data: Bytes, offsets: Ints, kinds: Bytes, counts: Ints, bounds: Ints, starts: Ints) -> int:
    chunk = 0
    for text in range(len(counts)):
        at, end, place, tame = offsets[text], offsets[text + 1], 0, False
        bounds[chunk], starts[chunk], chunk = at, 0, chunk + 1
        while at < end and data[at] == 32:
            at, place = at + 1, place + 1
        if at == end or kinds[point_at(data, at)[0]] != TAME:
            continue
        while at < end:
            point, following = point_at(data, at)
            if point == 32 and tame and following < end and kinds[point_at(data, following)[0]] == TAME:
                bounds[chunk], starts[chunk], chunk = at, place, chunk + 1
                counts[text] += 1
            tame = kinds[point] == TAME or (tame and kinds[point] == MARK)
            at, place = following, place + 1
    bounds[chunk] = offsets[-1]
    return chunk


@kernel
def _byte_places(data: Bytes, offsets: Ints, is_plain: Bools, texts: Ints, points: Ints, places: Ints) -> None:
    text = at = place = -1
    for i in range(len(points)):
        if is_plain[texts[i]]:
            places[i] = offsets[texts[i]] + points[i]
            continue
        if texts[i] != text or points[i] < place:
            text, at, place = texts[i], offsets[texts[i]], 0
        while place < points[i] and at < len(data):
            at, place = point_at(data, at)[1], place + 1
        places[i] = at


@kernel
def _gather(data: Bytes, starts: Ints, offsets: Ints, out: Bytes) -> None:
    """Most texts are short. Copying too much, which the next one overwrites, spares a branch on their length."""
    for text in range(len(starts)):
        source, target, length = data[starts[text] :], out[offsets[text] :], offsets[text + 1] - offsets[text]
        if length <= _STRIDE <= len(source):
            for at in range(_STRIDE):
                target[at] = source[at]
        else:
            for at in range(length):
                target[at] = source[at]
