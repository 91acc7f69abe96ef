"""Tokenize each distinct word once. That is correct only if no step of the tokenizer looks across a space."""

import json
import threading
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import regex
import tokenizers

from layertap_engine.corpus.values import strings_of, utf8_of
from layertap_kernels.arrays import Bools, Ints
from layertap_kernels.lexicon import Lexicon
from layertap_kernels.ragged import count_up_to, offsets_of, owners, ranges
from layertap_kernels.utf8 import MARK, TAME, WILD, Kinds, split_at_spaces

Encoded = tuple[Ints, Ints, Ints]
"""The number of tokens in each text, and the ids and spans of all the tokens.

A span is a start and an end. If words are numbered, the number of the token's word follows as a third column.
"""

_MOST_WORDS = (1 << 20) - 1
_MOST_BYTES = 64 << 20
"""The cache is emptied when it passes either limit."""
_WORDS_PER_TEXT = 256
"""New words are encoded this many at a time, as one text."""

_SAFE_WITH_ADDED_TOKENS = {"BertNormalizer", "NFC", "Lowercase"}
_SAFE_NORMALISERS = {*_SAFE_WITH_ADDED_TOKENS, "NFD", "NFKC", "NFKD", "StripAccents", "Nmt", "Precompiled", "Strip"}
_SPACE_SPLITTERS = {"BertPreTokenizer", "Whitespace", "WhitespaceSplit"}
_LLAMA_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|"
    r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_SAFE_PATTERNS = [{"Regex": _LLAMA_PATTERN}, {"Regex": _LLAMA_PATTERN.replace("{1,3}", "")}]
"""The patterns with which Llama and Qwen split a text."""
_JOINS_A_SPACE = regex.compile(r"[\p{GCB=Prepend}\p{GCB=Extend}\p{GCB=SpacingMark}]")
"""The characters that form one grapheme with a space beside them."""


def merge_in_order(groups: Sequence[tuple[Ints, Encoded]]) -> Encoded:
    """Put texts that were encoded in separate groups back in order. Each group comes with the indices of its texts."""
    lengths, ids, spans = map(np.concatenate, zip(*(encoded for _, encoded in groups), strict=True))
    order = np.argsort(np.concatenate([indices for indices, _ in groups]))
    tokens = ranges(offsets_of(lengths)[order], lengths[order])
    return lengths[order], ids[tokens], spans[tokens]


def splits_at_spaces(inner: tokenizers.Tokenizer) -> bool:
    """Return whether every step of a tokenizer is known never to look across a space. An unknown step might."""
    added = [token for token in inner.get_added_tokens_decoder().values() if not token.special]
    if any(token.rstrip or regex.search(r"\S\s", token.content) for token in added):
        return False
    if not all(_is_safe_normaliser(step, bool(added)) for step in _steps(inner.normalizer, "normalizers")):
        return False
    steps = _steps(inner.pre_tokenizer, "pretokenizers")
    splitters = [step for step in steps if step["type"] not in ("Digits", "Punctuation")]
    return bool(splitters) and _is_space_splitter(splitters[0])


def _steps(component: Any, key: str) -> list[dict[str, Any]]:
    """Return the JSON description of each step of a normaliser or a pre-tokenizer. `key` holds a sequence's steps."""
    if component is None:
        return []
    description = json.loads(component.__getstate__())
    return list(description.get(key, [description]))


def _is_safe_normaliser(step: dict[str, Any], has_added_tokens: bool) -> bool:
    if has_added_tokens:
        return step["type"] in _SAFE_WITH_ADDED_TOKENS
    collapses_spaces = step["type"] == "Replace" and (step["pattern"], step["content"]) == ({"Regex": " {2,}"}, " ")
    return step["type"] in _SAFE_NORMALISERS or collapses_spaces


def _is_space_splitter(step: dict[str, Any]) -> bool:
    return bool(
        step["type"] in _SPACE_SPLITTERS
        or (step["type"] == "ByteLevel" and step["use_regex"])
        or (step["type"] == "Metaspace" and step["split"])
        or (step["type"] == "Split" and step["behavior"] == "Isolated" and step["pattern"] in _SAFE_PATTERNS)
    )


class WordCache:
    """Encodes texts by cutting them before spaces, and looking up the tokens of each word.

    A word here is whatever lies between two cuts, including the space before it. The first word of a text is cached
    separately, because a tokenizer may treat it differently.
    """

    def __init__(self, encode: Callable[[Sequence[str]], Encoded], normaliser: Any) -> None:
        self._encode = encode
        self._normaliser = normaliser
        self._lock = threading.Lock()
        self._kinds = Kinds(self._kind_of)
        self._dummy_tokens = len(encode(["a"])[1])
        """The number of tokens in the dummy word that `_encode_later` puts first."""
        self._lexicon: Lexicon | None = None

    def __call__(self, texts: pa.Array) -> Encoded:
        data, offsets = utf8_of(texts)
        counts, bounds, starts = split_at_spaces(data, offsets, self._kinds.table_for(data))
        with self._lock:
            # The lexicon is put back only on success. After an interruption, it could hold words without their tokens.
            lexicon, self._lexicon = self._lexicon, None
            if not lexicon or lexicon.size + len(starts) > lexicon.room or lexicon.bytes > _MOST_BYTES:
                lexicon = Lexicon(max(_MOST_WORDS, len(starts)))
            numbers, new = lexicon.number(data, bounds, starts)
            if len(new):
                lexicon.learn(*self._encode_new(strings_of(data, bounds).take(new), starts[new] == 0))
            self._lexicon = lexicon
        token_offsets, ids, spans = lexicon.spell(numbers, starts)
        return np.diff(token_offsets[offsets_of(counts)]), ids, spans

    def _encode_new(self, words: pa.Array, is_first: Bools) -> Encoded:
        """Encode words that are not in the cache. `is_first` marks those that begin their text."""
        first = self._encode(words.filter(is_first).to_pylist())
        later = self._encode_later(words.filter(~is_first).to_pylist())
        return merge_in_order([(np.flatnonzero(is_first), first), (np.flatnonzero(~is_first), later)])

    def _encode_later(self, words: list[str]) -> Encoded:
        """Encode words as they come out when another word precedes them.

        For speed, many are joined into one text, after the dummy word "a". A text ends early after a word whose last
        character could affect the next word.
        """
        last_characters = np.frombuffer("".join([word[-1] for word in words]).encode("utf-32-le"), np.uint32)
        early_stops = 1 + np.flatnonzero(self._kinds.table[last_characters] != TAME)
        stops = np.union1d(early_stops, [*range(_WORDS_PER_TEXT, len(words), _WORDS_PER_TEXT), len(words)])
        firsts = np.append(0, stops[:-1])
        texts = ["".join(["a", *words[first:stop]]) for first, stop in zip(firsts, stops, strict=True)]
        lengths, ids, spans = self._encode(texts)

        # Drop the dummy's tokens, and find each other token's word from its offset among all the words, end to end.
        kept = ranges(offsets_of(lengths)[:-1] + self._dummy_tokens, lengths - self._dummy_tokens)
        token_texts = owners(lengths)[kept]
        word_offsets = offsets_of(np.fromiter(map(len, words), np.int64))
        spans = spans[kept] + (word_offsets[firsts] - len("a"))[token_texts, None]
        token_words = np.minimum(count_up_to(word_offsets, spans[:, 0]), stops[token_texts]) - 1
        return np.bincount(token_words, minlength=len(words)), ids[kept], spans - word_offsets[token_words, None]

    def _kind_of(self, character: str) -> int:
        """Classify a character for `split_at_spaces`, which cuts only between two safe ones.

        A character is safe if it is still one character after normalising, and neither is a space nor joins one.
        """
        category = unicodedata.category(character)[0]
        example = f"a{character}a"
        normalised = example if self._normaliser is None else self._normaliser.normalize_str(example)
        if category not in "LNPSM" or "▁" in normalised or len(normalised.split()) > 1:
            return WILD
        if category == "M":
            return MARK
        return TAME if len(normalised) == 3 and not _JOINS_A_SPACE.match(character) else WILD
