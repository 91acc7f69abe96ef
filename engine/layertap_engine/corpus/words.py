"""Find where a record's words lie in its text. The rules are the same for every model, so stores' rows line up."""

import functools
from collections.abc import Sequence
from itertools import chain, compress
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import regex

from layertap_engine.config.choices import WordRule
from layertap_kernels.arrays import Ints
from layertap_kernels.ragged import offsets_of, owners
from layertap_kernels.utf8 import AWKWARD, SPACE, STARTS, Kinds, find_words
from .control_tokens import hold_any
from .values import utf8_of

_NOT_HAN = r"--[\p{Han}&&\p{Ideographic}]"
_LETTER = r"[[\p{L}\p{N}]" + _NOT_HAN + "]"
_IN_A_WORD = r"[[\p{L}\p{N}\p{M}\p{Cf}]" + _NOT_HAN + "]"
# `\X` would find flags too, but counts back to the start of their run for each, in quadratic time.
_FLAG = r"\p{Regional_Indicator}{2}[\p{GCB=Extend}\p{GCB=ZWJ}\p{GCB=SpacingMark}]*"
_OTHER_GRAPHEME = r"(?!\s)\X"
_RULES = {
    "punctuation": regex.compile(f"{_LETTER}{_IN_A_WORD}*|{_FLAG}|{_OTHER_GRAPHEME}", regex.VERSION1),
    "whitespace": regex.compile(r"\S+"),
}

# A kernel splits most texts, by the kind of each character. The patterns in `_RULES` split a text that has a character
# whose neighbours matter, or a combining mark outside a word.
_JOINS = r"[\p{GCB=Extend}\p{GCB=SpacingMark}\p{GCB=ZWJ}]"
_KIND = regex.compile(
    rf"(\s)|((?!{_JOINS}){_LETTER})|({_IN_A_WORD})|([\p{{GCB=Other}}\p{{GCB=Control}}])|(.)",
    regex.VERSION1 | regex.DOTALL,
)
"""Classifies one character. The groups are numbered like the kinds of character in the kernel `find_words`."""
_KINDS = {
    "punctuation": Kinds(lambda character: next(_KIND.finditer(character)).lastindex or AWKWARD),
    "whitespace": Kinds(lambda character: STARTS if _RULES["whitespace"].match(character) else SPACE),
}


class ControlTokenRule(NamedTuple):
    """The rule `punctuation`, except that each of these control tokens is one word."""

    tokens: tuple[str, ...]


Rule = WordRule | ControlTokenRule


@functools.cache
def _pattern_with(tokens: tuple[str, ...]) -> regex.Pattern[str]:
    plain = _RULES["punctuation"]
    return regex.compile(rf"\L<tokens>|{plain.pattern}", regex.VERSION1, tokens=tokens) if tokens else plain


def locate_all_words(contents: Sequence[str | Sequence[str]], rule: Rule) -> tuple[list[str], Ints, Ints]:
    """Do `locate_words` for many contents at once. Returns their texts, their word counts, and all the words' spans."""
    is_raw = [isinstance(content, str) for content in contents]
    texts = [content if isinstance(content, str) else " ".join(content) for content in contents]
    raw_counts, raw_spans = split_texts(pa.array(list(compress(texts, is_raw)), pa.string()), rule)
    if all(is_raw):
        return texts, raw_counts, raw_spans
    is_given = np.logical_not(is_raw)
    given_owners, given_spans = _locate_given_words(list(compress(contents, is_given)))
    text_of_word = np.concatenate([np.flatnonzero(is_raw)[owners(raw_counts)], np.flatnonzero(is_given)[given_owners]])
    spans = np.concatenate([raw_spans, given_spans])[np.argsort(text_of_word, kind="stable")]
    return texts, np.bincount(text_of_word, minlength=len(texts)), spans


def split_texts(texts: pa.Array, rule: Rule) -> tuple[Ints, Ints]:
    """Split raw texts into words. Returns each text's number of words, and all the words' spans.

    A kernel splits most texts, and the regular expression splits those that the kernel cannot decide.
    """
    data, offsets = utf8_of(texts)
    kinds = _KINDS[rule if isinstance(rule, str) else "punctuation"]
    counts, spans, undecided = find_words(data, offsets, kinds.table_for(data))
    if isinstance(rule, ControlTokenRule):
        undecided |= hold_any(texts, rule.tokens)
    if not undecided.any():
        return counts, spans
    again = [locate_words(text, rule)[1] for text in texts.filter(undecided).to_pylist()]
    decided = spans[~undecided[owners(counts)]]
    counts[undecided] = list(map(len, again))
    redone = undecided[owners(counts)]
    spans = np.empty((counts.sum(), 2), np.int64)
    spans[~redone] = decided
    spans[redone] = np.reshape(list(chain.from_iterable(again)), (-1, 2))
    return counts, spans


def _locate_given_words(sentences: Sequence[Sequence[str]]) -> tuple[Ints, Ints]:
    """Return each word's sentence, and its span when the sentence's words are joined by spaces."""
    counts = np.fromiter(map(len, sentences), np.int64)
    lengths = np.fromiter(map(len, chain.from_iterable(sentences)), np.int64)
    owner = owners(counts)
    offsets = offsets_of(lengths + 1)
    starts = offsets[:-1] - offsets[offsets_of(counts)[owner]]
    return owner, np.column_stack([starts, starts + lengths])


def locate_words(content: str | Sequence[str], rule: Rule) -> tuple[str, list[tuple[int, int]]]:
    """Return the text that the model sees, and each word's span in it, in code points."""
    if isinstance(content, str):
        pattern = _RULES[rule] if isinstance(rule, str) else _pattern_with(rule.tokens)
        return content, [match.span() for match in pattern.finditer(content)]
    spans, start = [], 0
    for word in content:
        spans.append((start, start + len(word)))
        start += len(word) + 1
    return " ".join(content), spans
