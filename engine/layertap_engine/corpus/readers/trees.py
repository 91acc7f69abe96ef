"""Read bracketed trees, as the Penn Treebank has them. A tree is a record, and its leaves are the words."""

import re
from collections.abc import Iterator

from layertap_engine.corpus.record import MAX_RECORD_BYTES, TOO_LARGE, Fault, Item, Record, size_of
from .source import Head, Source

_ATOM = r"[^ \t()]++"
_PIECE = re.compile(rf"\([ \t]*+({_ATOM})[ \t]++({_ATOM})[ \t]*+\)|(\()[ \t]*+(?:{_ATOM})?|(\))|({_ATOM})")
"""A leaf's tag and word; or the opening of a phrase; or its end; or a stray word."""
_OPENING = re.compile(rf"\(\s*+(?:{_ATOM}\s*+)?\(")
_COMMENT = ("*x*", "#", "%", ";")
_EMPTY_ELEMENT = "-NONE-"
_ESCAPES = {"-LRB-": "(", "-RRB-": ")", "-LSB-": "[", "-RSB-": "]", "-LCB-": "{", "-RCB-": "}", r"\/": "/", r"\*": "*"}
_ESCAPE = re.compile("|".join(map(re.escape, _ESCAPES)))


def looks_like_trees(head: Head) -> bool:
    text = " ".join(line[:2000].strip() for _, line in head[:50] if not line.startswith(_COMMENT))
    pieces = _PIECE.findall(text)
    leaves, strays = (sum(bool(piece[group]) for piece in pieces) for group in (0, 4))
    return bool(_OPENING.match(text)) and 20 * strays < leaves


def read_trees(source: Source) -> Iterator[Item]:
    """A bracket at a line's very start begins a tree, so one that is not closed spoils no other."""
    lines: list[tuple[int, str | Fault]] = []
    size = 0
    for number, line in source.filled_lines():
        if isinstance(line, str) and line.startswith(_COMMENT):
            continue
        is_closed = size and isinstance(line, Fault) and _is_balanced(lines)
        if lines and (is_closed or (isinstance(line, str) and line.startswith("("))):
            yield from _trees_in(lines)
            lines, size = [], 0
        lines.append((number, line))
        if (size := size + (size_of(line) if isinstance(line, str) else 0)) > MAX_RECORD_BYTES:
            raise Fault(number, f"{TOO_LARGE} Begin each tree at the start of a line.")
    yield from _trees_in(lines)


def _is_balanced(lines: list[tuple[int, str | Fault]]) -> bool:
    return not sum(line.count("(") - line.count(")") for _, line in lines if isinstance(line, str))


def _trees_in(lines: list[tuple[int, str | Fault]]) -> list[Item]:
    trees, leaves, depth, first = list[Item](), list[tuple[str, str]](), 0, 0
    for number, line in lines:
        if isinstance(line, Fault):
            return [*trees, line]
        for tag, word, opens, closes, stray in _PIECE.findall(line):
            first = first or number
            depth += bool(opens) - bool(closes)
            if stray or depth < 0:
                return [*trees, Fault(number, f"has a stray {(stray or closes)!r:.40}. Write each word as (TAG word).")]
            if tag and tag != _EMPTY_ELEMENT:
                leaves.append((_ESCAPE.sub(lambda escape: _ESCAPES[escape[0]], word), tag))
            if not depth:
                trees.append(Record([one for one, _ in leaves], first, labels={"tag": [one for _, one in leaves]}))
                leaves, first = [], 0
    return (
        [*trees, Fault(first, "opens a tree that is not closed. Close it, and indent its later lines.")]
        if depth
        else trees
    )
