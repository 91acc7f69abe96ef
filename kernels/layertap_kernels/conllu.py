"""Find the fields of tidy CoNLL-U in its UTF-8: ten on each word's line, with nothing to trim and nothing amiss."""

from typing import NamedTuple

import numpy as np

from .arrays import Bools, Bytes, Ints
from .jit import inlined, kernel
from .utf8 import SPACE, point_at

_TAB, _LINE_FEED, _HASH, _EQUALS, _ZERO = b"\t\n#=0"
_HYPHEN, _POINT, _UNDERSCORE = b"-._"
FORM, HEAD, FIELDS = 1, 6, 10


class Fields(NamedTuple):
    sentences: Ints
    """(sentences, 2): each one's first word, and that word's line, from 0."""
    tabs: Ints
    """(11, words): field f lies between the bytes tabs[f] and tabs[f + 1]."""
    heads: Ints
    """-1 for _."""
    comments: Ints
    """(comments, 4), of those with an =: the sentence, and the bytes of the #, that = and the line's end."""


def find_fields(data: Bytes, kinds: Bytes) -> Fields | None:
    """None if it is not tidy. `data` ends with a line feed, and `kinds` says which characters are a `SPACE`."""
    lines, counts = int(np.count_nonzero(data == _LINE_FEED)), np.zeros(3, np.int64)
    sentences, tabs, heads, comments = (
        np.empty(shape, np.int64) for shape in ((lines, 2), (FIELDS + 1, lines), lines, (lines, 4))
    )
    if not _find_fields(data, kinds, sentences, tabs, heads, comments, counts):
        return None
    return Fields(sentences[: counts[0]], tabs[:, : counts[1]], heads[: counts[1]], comments[: counts[2]])


def is_underscore(data: Bytes, starts: Ints, stops: Ints) -> Bools:
    return np.asarray((stops - starts == 1) & (data[starts] == _UNDERSCORE))


@kernel
def _find_fields(
    data: Bytes, kinds: Bytes, sentences: Ints, tabs: Ints, heads: Ints, comments: Ints, counts: Ints
) -> bool:
    at = line = sentence = word = comment = length = highest = 0
    begun = False
    while at <= len(data):
        if at == len(data) or data[at] == _LINE_FEED:
            if highest > length or (begun and not length):
                return False
            sentence, length, highest, begun = sentence + (length > 0), 0, 0, False
        elif data[at] == _HASH:
            start, equals, begun = at, -1, True
            while data[at] != _LINE_FEED:
                equals = at if equals < 0 and data[at] == _EQUALS else equals
                at += 1
            if equals >= 0:
                comments[comment, 0], comments[comment, 1] = sentence, start
                comments[comment, 2], comments[comment, 3] = equals, at
                comment += 1
        else:
            own, begun = tabs[:, word], True
            at = _find_tabs(data, at, own)
            if at < 0:
                return False
            if _number(data, own[0] + 1, own[1]) == length + 1 and data[own[0] + 1] != _ZERO:
                heads[word] = _number(data, own[HEAD] + 1, own[HEAD + 1])
                is_blank = own[HEAD + 1] - own[HEAD] == 2 and data[own[HEAD] + 1] == _UNDERSCORE
                if not (_are_trim(data, kinds, own) and (heads[word] >= 0 or is_blank)):
                    return False
                if not length:
                    sentences[sentence, 0], sentences[sentence, 1] = word, line
                highest, length, word = max(highest, heads[word]), length + 1, word + 1
            elif not _is_range(data, own[0] + 1, own[1]):
                return False
        at, line = at + 1, line + 1
    counts[0], counts[1], counts[2] = sentence, word, comment
    return True


@inlined
def _find_tabs(data: Bytes, at: int, tabs: Ints) -> int:
    """Returns the line's end, or -1 if it has other than ten fields."""
    tabs[0], field = at - 1, 1
    while data[at] != _LINE_FEED:
        if data[at] == _TAB:
            tabs[min(field, FIELDS)] = at
            field += 1
        at += 1
    tabs[FIELDS] = at
    return at if field == FIELDS else -1


@inlined
def _number(data: Bytes, start: int, stop: int) -> int:
    """-1 unless it is one."""
    value = 0 if 0 < stop - start < 10 else -1
    for at in range(start, stop):
        digit = np.int64(data[at]) - _ZERO
        value = 10 * value + int(digit) if value >= 0 and 0 <= digit <= 9 else -1
    return value


@inlined
def _is_range(data: Bytes, start: int, stop: int) -> bool:
    """The ID of a multiword token, or of an empty node."""
    for at in range(start, stop):
        if data[at] in (_HYPHEN, _POINT):
            return _number(data, start, at) >= 0 and _number(data, at + 1, stop) >= 0
    return False


@inlined
def _are_trim(data: Bytes, kinds: Bytes, tabs: Ints) -> bool:
    for field in range(FORM, FIELDS):
        first, last = tabs[field] + 1, tabs[field + 1] - 1
        if first <= last and 32 < data[first] < 0x7F and 32 < data[last] < 0x7F:
            continue
        while data[last] & 0xC0 == 0x80:
            last -= 1
        if first > last or kinds[point_at(data, first)[0]] == SPACE or kinds[point_at(data, last)[0]] == SPACE:
            return False
    return True
