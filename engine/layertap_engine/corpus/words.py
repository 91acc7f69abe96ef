"""Where a record's words lie in its text. The rules are the same for every model, so stores line up row for row."""

from collections.abc import Sequence

import regex

from layertap_engine.options import WordRule

_NOT_HAN = r"--[\p{Han}&&\p{Ideographic}]"
_LETTERS_AND_DIGITS = r"[[\p{L}\p{N}]" + _NOT_HAN + r"][[\p{L}\p{N}\p{M}\p{Cf}]" + _NOT_HAN + "]*"
# `\X` would find flags too, but counts back to the start of their run for each, in quadratic time.
_FLAG = r"\p{Regional_Indicator}{2}[\p{GCB=Extend}\p{GCB=ZWJ}\p{GCB=SpacingMark}]*"
_OTHER_GRAPHEME = r"(?!\s)\X"
_RULES = {
    "punctuation": regex.compile(f"{_LETTERS_AND_DIGITS}|{_FLAG}|{_OTHER_GRAPHEME}", regex.VERSION1),
    "whitespace": regex.compile(r"\S+"),
}


def locate_words(content: str | Sequence[str], rule: WordRule) -> tuple[str, list[tuple[int, int]]]:
    """The text that the model sees, and each word's span in it, in code points."""
    if isinstance(content, str):
        return content, [match.span() for match in _RULES[rule].finditer(content)]
    spans, start = [], 0
    for word in content:
        spans.append((start, start + len(word)))
        start += len(word) + 1
    return " ".join(content), spans
