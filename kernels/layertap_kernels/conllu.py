"""Find the fields of clean CoNLL-U in its UTF-8 bytes.

It is clean if each word's line has ten fields, none with white space to trim, and the IDs and heads are valid.
"""

from typing import NamedTuple

import numpy as np

from .arrays import Bools, Bytes, Ints
from .jit import inlined, kernel
from .utf8 import SPACE, point_at

_TAB, _LINE_FEED, _HASH, _EQUALS, _ZERO = b"\t\n#=0"
_HYPHEN, _POINT, _UNDERSCORE = b"-._"
FORM, HEAD, FIELDS = 1, 6, 10


class Fields(NamedTuple):
    """Where the parts of a treebank lie. All offsets count bytes."""

    sentences: Ints
    """(sentences, 2): the index of each sentence's first word, and that word's line, counted from 0."""
    tabs: Ints
    """(11, words): field f of a word lies between the offsets tabs[f] and tabs[f + 1], which it does not include."""
    heads: Ints
    """Each word's head, or -1 for an underscore."""
    comments: Ints
    """(comments, 4), for each comment with an equals sign: its sentence, and the offsets of its #, = and end."""
    other_tokens: Ints
    """(lines, 3), for each multiword token or empty node: its sentence, and the offsets of its line's start and end."""


def find_fields(data: Bytes, kinds: Bytes) -> Fields | None:
    """Return the fields, or None if the treebank is not clean.

    `data` must end with a line feed. `kinds` says which code points are a `SPACE`.
    """
    lines = int(np.count_nonzero(data == _LINE_FEED))
    sentences = np.empty((lines, 2), np.int64)
    tabs = np.empty((FIELDS + 1, lines), np.int64)
    heads = np.empty(lines, np.int64)
    comments = np.empty((lines, 4), np.int64)
    other_tokens = np.empty((lines, 3), np.int64)
    counts = np.zeros(4, np.int64)
    if not _find_fields(data, kinds, sentences, tabs, heads, comments, other_tokens, counts):
        return None
    n_sentences, n_words, n_comments, n_others = counts
    return Fields(
        sentences[:n_sentences], tabs[:, :n_words], heads[:n_words], comments[:n_comments], other_tokens[:n_others]
    )


def is_underscore(data: Bytes, starts: Ints, stops: Ints) -> Bools:
    return np.asarray((stops - starts == 1) & (data[starts] == _UNDERSCORE))


@kernel
def _find_fields(
    data: Bytes, kinds: Bytes, sentences: Ints, tabs: Ints, heads: Ints, comments: Ints, others: Ints, counts: Ints
) -> bool:
    """Fill the arrays, a line at a time, and put their lengths in `counts`. Returns whether the treebank is clean."""
    at = line = sentence = word = comment = other = 0
    length = highest_head = 0  # These describe the current sentence.
    has_begun = False
    while at <= len(data):
        start = at
        if at == len(data) or data[at] == _LINE_FEED:
            if highest_head > length or (has_begun and not length):
                return False
            sentence += length > 0
            length = highest_head = 0
            has_begun = False
        elif data[at] == _HASH:
            has_begun = True
            equals = -1
            while data[at] != _LINE_FEED:
                equals = at if equals < 0 and data[at] == _EQUALS else equals
                at += 1
            if equals >= 0:
                comments[comment, 0], comments[comment, 1] = sentence, start
                comments[comment, 2], comments[comment, 3] = equals, at
                comment += 1
        else:
            has_begun = True
            line_tabs = tabs[:, word]
            at = _find_tabs(data, at, line_tabs)
            if at < 0:
                return False
            if _parse_number(data, start, line_tabs[1]) == length + 1 and data[start] != _ZERO:
                head_start, head_stop = line_tabs[HEAD] + 1, line_tabs[HEAD + 1]
                heads[word] = _parse_number(data, head_start, head_stop)
                has_no_head = head_stop - head_start == 1 and data[head_start] == _UNDERSCORE
                if not (_are_trimmed(data, kinds, line_tabs) and (heads[word] >= 0 or has_no_head)):
                    return False
                if not length:
                    sentences[sentence, 0], sentences[sentence, 1] = word, line
                highest_head = max(highest_head, heads[word])
                length += 1
                word += 1
            elif _is_other_token_id(data, start, line_tabs[1]):
                others[other, 0], others[other, 1], others[other, 2] = sentence, start, at
                other += 1
            else:
                return False
        at += 1
        line += 1
    counts[0], counts[1], counts[2], counts[3] = sentence, word, comment, other
    return True


@inlined
def _find_tabs(data: Bytes, at: int, tabs: Ints) -> int:
    """Fill `tabs` for the line that starts at `at`. Returns the line's end, or -1 unless it has ten fields."""
    tabs[0], field = at - 1, 1
    while data[at] != _LINE_FEED:
        if data[at] == _TAB:
            tabs[min(field, FIELDS)] = at
            field += 1
        at += 1
    tabs[FIELDS] = at
    return at if field == FIELDS else -1


@inlined
def _parse_number(data: Bytes, start: int, stop: int) -> int:
    """Return the number that these bytes spell, or -1 unless they are one to nine digits."""
    value = 0 if 0 < stop - start < 10 else -1
    for at in range(start, stop):
        digit = np.int64(data[at]) - _ZERO
        value = 10 * value + int(digit) if value >= 0 and 0 <= digit <= 9 else -1
    return value


@inlined
def _is_other_token_id(data: Bytes, start: int, stop: int) -> bool:
    """Return whether these bytes are the ID of a multiword token (1-2) or of an empty node (1.1)."""
    for at in range(start, stop):
        if data[at] in (_HYPHEN, _POINT):
            return _parse_number(data, start, at) >= 0 and _parse_number(data, at + 1, stop) >= 0
    return False


@inlined
def _are_trimmed(data: Bytes, kinds: Bytes, tabs: Ints) -> bool:
    """Return whether every field after the ID is filled, and has no white space at either end."""
    for field in range(FORM, FIELDS):
        first, last = tabs[field] + 1, tabs[field + 1] - 1
        if first <= last and 32 < data[first] < 0x7F and 32 < data[last] < 0x7F:
            continue
        while data[last] & 0xC0 == 0x80:
            last -= 1
        if first > last or kinds[point_at(data, first)[0]] == SPACE or kinds[point_at(data, last)[0]] == SPACE:
            return False
    return True
