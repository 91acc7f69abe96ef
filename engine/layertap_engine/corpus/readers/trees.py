"""Read bracketed trees, as the Penn Treebank has them. A tree is a record, and its leaves are the words."""

import re
from collections.abc import Iterator

from layertap_engine.corpus.record import MAX_RECORD_BYTES, TOO_LARGE, Fault, Item, Record, size_of
from .source import Head, Source

_ATOM = r"[^ \t()]++"
_TREE_TOKEN = re.compile(rf"\([ \t]*+({_ATOM})[ \t]++({_ATOM})[ \t]*+\)|(\()[ \t]*+(?:{_ATOM})?|(\))|({_ATOM})")
"""Matches a leaf with its tag and word, the opening of a phrase, the end of a phrase, or a stray word."""
_OPENING = re.compile(rf"\(\s*+(?:{_ATOM}\s*+)?\(")
_COMMENT = ("*x*", "#", "%", ";", "<")
_EMPTY_ELEMENT = re.compile(r"-NONE- .*")
_HISTORICAL_EMPTY_ELEMENT = re.compile(r"(-NONE-|ID|CODE) .*|\S+ (0|\*([\w-]+\*)?(-\d+)?)")
"""Matches "TAG word" for a leaf that is not a word in the Penn corpora of historical English.

Those give each tree an ID, and do not use -NONE-.
"""
_ESCAPES = {"-LRB-": "(", "-RRB-": ")", "-LSB-": "[", "-RSB-": "]", "-LCB-": "{", "-RCB-": "}", r"\/": "/", r"\*": "*"}
_ESCAPE = re.compile("|".join(map(re.escape, _ESCAPES)))


def looks_like_trees(head: Head) -> bool:
    text = " ".join(line[:2000].strip() for _, line in head[:50] if not line.startswith(_COMMENT))
    tokens = _TREE_TOKEN.findall(text)
    tags, strays = [token[0] for token in tokens if token[0]], sum(bool(token[4]) for token in tokens)
    in_capitals = sum(tag[:2] == tag[:2].upper() for tag in tags)
    return bool(_OPENING.match(text)) and 20 * strays < len(tags) and in_capitals > 0.8 * len(tags)


def read_trees(source: Source) -> Iterator[Item]:
    """Yield a record for each tree.

    A line that begins as the last tree did starts a new tree, so a tree that is not closed spoils no other.
    """
    is_historical = any("(ID " in line for _, line in source.head())
    empty = _HISTORICAL_EMPTY_ELEMENT if is_historical else _EMPTY_ELEMENT
    lines: list[tuple[int, str | Fault]] = []
    size, depth, root = 0, 0, ""
    for number, line in source.filled_lines():
        text = line if isinstance(line, str) else ""
        if text.startswith(_COMMENT):
            continue
        if lines and (depth <= 0 or (root and _root_of(text) == root)):
            yield from _trees_in(lines, empty)
            lines, size, depth = [], 0, 0
        root = root if lines else _root_of(text)
        lines.append((number, line))
        size += size_of(text)
        depth += text.count("(") - text.count(")")
        if size > MAX_RECORD_BYTES:
            raise Fault(number, f"{TOO_LARGE} Check that its tree is closed.")
    yield from _trees_in(lines, empty)


def _root_of(line: str) -> str:
    """Return the bracket and label that an unindented line begins with, such as "(ROOT", or ""."""
    return found[0] if (found := re.match(r"\([^ \t()]*", line)) else ""


def _trees_in(lines: list[tuple[int, str | Fault]], empty: re.Pattern[str]) -> list[Item]:
    """Return the trees on these lines, up to the first fault. Leaves that match `empty` are left out."""
    trees: list[Item] = []
    words: list[str] = []
    tags: list[str] = []
    depth = first = 0
    for number, line in lines:
        if isinstance(line, Fault):
            return [*trees, line]
        for tag, word, opens, closes, stray in _TREE_TOKEN.findall(line):
            first = first or number
            depth += bool(opens) - bool(closes)
            if stray or depth < 0:
                return [*trees, Fault(number, f"has a stray {(stray or closes)!r:.40}. Write each word as (TAG word).")]
            if tag and not empty.fullmatch(f"{tag} {word}"):
                words.append(_ESCAPE.sub(lambda escape: _ESCAPES[escape[0]], word))
                tags.append(tag)
            if not depth:
                if words:
                    trees.append(Record(words, first, labels={"tag": tags}))
                words, tags, first = [], [], 0
    return [*trees, Fault(first, "opens a tree that is not closed. Close it.")] if depth else trees
