"""Where a record's words lie in its text. The rules are the same for every model, so stores line up row for row."""

from collections.abc import Sequence
from itertools import chain, compress

import numpy as np
import regex

from layertap_engine.config.choices import WordRule
from layertap_kernels.arrays import Ints
from layertap_kernels.ragged import offsets_of, owners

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

# Most characters can be judged alone. A text with an awkward one, or with a mark outside a word, goes to `_RULES`.
_UNSEEN, _SPACE, _STARTS, _CONTINUES, _ALONE, _AWKWARD = range(6)
_JOINS = r"[\p{GCB=Extend}\p{GCB=SpacingMark}\p{GCB=ZWJ}]"
_KIND = regex.compile(
    rf"(\s)|((?!{_JOINS}){_LETTER})|({_IN_A_WORD})|([\p{{GCB=Other}}\p{{GCB=Control}}])|(.)",
    regex.VERSION1 | regex.DOTALL,
)
_kinds = np.zeros(0x110000, np.uint8)

Rule = WordRule | regex.Pattern[str]


def keeping_whole(rule: WordRule, tokens: Sequence[str]) -> Rule:
    """Such that none of the `tokens` is split at its punctuation."""
    if rule == "whitespace" or not tokens:
        return rule
    return regex.compile(rf"\L<tokens>|{_RULES[rule].pattern}", regex.VERSION1, tokens=tokens)


def locate_all_words(contents: Sequence[str | Sequence[str]], rule: Rule) -> tuple[list[str], Ints, Ints]:
    """`locate_words` for many at once, on arrays: the texts, how many words each has, and all their spans."""
    raw = np.array([isinstance(content, str) for content in contents], bool)
    texts = [content if isinstance(content, str) else " ".join(content) for content in contents]
    found = [
        (np.flatnonzero(raw), *_split(list(compress(texts, raw)), rule)),
        (np.flatnonzero(~raw), *_measure(list(compress(contents, ~raw)))),
    ]
    owner_texts = np.concatenate([numbers[owner] for numbers, owner, _ in found])
    spans = np.concatenate([spans for _, _, spans in found])[np.argsort(owner_texts, kind="stable")]
    return texts, np.bincount(owner_texts, minlength=len(texts)), spans


def _split(texts: Sequence[str], rule: Rule) -> tuple[Ints, Ints]:
    """For each word: its text's number, and its span."""
    points = np.frombuffer(" ".join(["", *texts, ""]).encode("utf-32-le", "surrogatepass"), "<u4")
    for point in np.unique(points[_kinds[points] == _UNSEEN]).tolist():
        _kinds[point] = next(_KIND.finditer(chr(point))).lastindex or _AWKWARD
    kinds = np.where(_kinds[points] == _SPACE, _SPACE, _STARTS) if rule == "whitespace" else _kinds[points]
    inside, alone = (kinds == _STARTS) | (kinds == _CONTINUES), kinds == _ALONE
    starts = np.flatnonzero((inside[1:] & ~inside[:-1]) | alone[1:]) + 1
    ends = np.flatnonzero((inside[:-1] & ~inside[1:]) | alone[:-1]) + 1
    bases = 1 + offsets_of(np.fromiter(map(len, texts), np.int64) + 1)
    owner = np.searchsorted(bases, starts, "right") - 1
    spans = np.column_stack([starts, ends]) - bases[owner, None]
    odd = np.append(np.flatnonzero(kinds == _AWKWARD), starts[kinds[starts] == _CONTINUES])
    odd = odd if isinstance(rule, str) else starts  # another pattern must see every text
    if not len(awkward := np.unique(np.searchsorted(bases, odd, "right") - 1)):
        return owner, spans
    again = np.array([(number, *span) for number in awkward for span in locate_words(texts[number], rule)[1]], np.int64)
    kept = ~np.isin(owner, awkward)
    return np.append(owner[kept], again[:, 0]), np.vstack([spans[kept], again[:, 1:]])


def _measure(sentences: Sequence[Sequence[str]]) -> tuple[Ints, Ints]:
    """The same, for words that are given."""
    counts = np.fromiter(map(len, sentences), np.int64)
    lengths, owner = np.fromiter(map(len, chain.from_iterable(sentences)), np.int64), owners(counts)
    offsets = offsets_of(lengths + 1)
    starts = offsets[:-1] - offsets[offsets_of(counts)[owner]]
    return owner, np.column_stack([starts, starts + lengths])


def locate_words(content: str | Sequence[str], rule: Rule) -> tuple[str, list[tuple[int, int]]]:
    """The text that the model sees, and each word's span in it, in code points."""
    if isinstance(content, str):
        return content, [match.span() for match in (_RULES[rule] if isinstance(rule, str) else rule).finditer(content)]
    spans, start = [], 0
    for word in content:
        spans.append((start, start + len(word)))
        start += len(word) + 1
    return " ".join(content), spans
