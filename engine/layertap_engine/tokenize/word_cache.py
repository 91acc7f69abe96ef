"""Tokenize each distinct word once. That is sound only for a tokenizer in which nothing reaches across a space."""

import json
import threading
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import regex
import tokenizers

from layertap_engine.corpus.strings import strings_of, utf8_of
from layertap_kernels.arrays import Bools, Ints
from layertap_kernels.lexicon import Lexicon
from layertap_kernels.ragged import offsets_of, owners, ranges
from layertap_kernels.sequences import count_up_to
from layertap_kernels.utf8 import MARK, TAME, WILD, Kinds, split_at_spaces

Encoded = tuple[Ints, Ints, Ints]
"""Each text's length, and the ids and spans of all their tokens."""

_MOST_WORDS, _MOST_BYTES = (1 << 20) - 1, 64 << 20
"""Past either, it starts afresh."""
_BY_CHARACTER = {"BertNormalizer", "NFC", "Lowercase"}
_LOCAL = {*_BY_CHARACTER, "NFD", "NFKC", "NFKD", "StripAccents", "Nmt", "Precompiled", "Strip"}
_SPLITTERS = {"BertPreTokenizer", "Whitespace", "WhitespaceSplit"}
_LLAMA_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|"
    r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_PATTERNS = [{"Regex": _LLAMA_PATTERN}, {"Regex": _LLAMA_PATTERN.replace("{1,3}", "")}]  # the second is Qwen's
_JOINS = regex.compile(r"[\p{GCB=Prepend}\p{GCB=Extend}\p{GCB=SpacingMark}]")
"""These make one grapheme with a space beside them."""


def interleaved(parts: Sequence[tuple[Ints, Encoded]]) -> Encoded:
    """Put texts that were encoded apart back in order. Each part comes with the places of its texts."""
    lengths, ids, spans = map(np.concatenate, zip(*(encoded for _, encoded in parts), strict=True))
    order = np.argsort(np.concatenate([places for places, _ in parts]))
    tokens = ranges(offsets_of(lengths)[order], lengths[order])
    return lengths[order], ids[tokens], spans[tokens]


def parts_at_spaces(inner: tokenizers.Tokenizer) -> bool:
    """Only the parts that are known to keep to their own side of a space count as doing so."""
    normalisers, splitters = _steps(inner.normalizer, "normalizers"), _steps(inner.pre_tokenizer, "pretokenizers")
    splitter = next((step for step in splitters if step["type"] not in ("Digits", "Punctuation")), {"type": None})
    added = [token for token in inner.get_added_tokens_decoder().values() if not token.special]
    splits = (
        splitter["type"] in _SPLITTERS
        or (splitter["type"] == "ByteLevel" and splitter["use_regex"])
        or (splitter["type"] == "Metaspace" and splitter["split"])
        or (splitter["type"] == "Split" and splitter["behavior"] == "Isolated" and splitter["pattern"] in _PATTERNS)
    )
    known = (
        step["type"] in (_BY_CHARACTER if added else _LOCAL)
        or (step["type"] == "Replace" and not added and (step["pattern"], step["content"]) == ({"Regex": " {2,}"}, " "))
        for step in normalisers
    )
    return bool(splits) and all(known) and not any(one.rstrip or regex.search(r"\S\s", one.content) for one in added)


def _steps(part: Any, key: str) -> list[dict[str, Any]]:
    described = json.loads(part.__getstate__()) if part is not None else {key: []}
    return list(described.get(key, [described]))


class WordCache:
    """A word is what lies between two cuts, with the space before it. A text's first may get other tokens."""

    def __init__(self, encode: Callable[[Sequence[str]], Encoded], normaliser: Any) -> None:
        self._encode, self._normaliser, self._lock = encode, normaliser, threading.Lock()
        self._kinds, self._lead = Kinds(self._kind_of), len(encode(["a"])[1])
        self._lexicon: Lexicon | None = None

    def __call__(self, texts: pa.Array) -> Encoded:
        data, offsets = utf8_of(texts)
        counts, bounds, starts = split_at_spaces(data, offsets, self._kinds.table_for(data))
        with self._lock:
            lexicon, self._lexicon = self._lexicon, None  # if this is interrupted, it knows words without their tokens
            if not lexicon or lexicon.size + len(starts) > lexicon.room or lexicon.bytes > _MOST_BYTES:
                lexicon = Lexicon(max(_MOST_WORDS, len(starts)))
            numbers, new = lexicon.number(data, bounds, starts)
            if len(new):
                lexicon.learn(*self._encode_new(strings_of(data, bounds).take(new), starts[new] == 0))
            self._lexicon = lexicon
        firsts, ids, spans = lexicon.spell(numbers, starts)
        return np.diff(firsts[offsets_of(counts)]), ids, spans

    def _encode_new(self, words: pa.Array, is_first: Bools) -> Encoded:
        firsts, later = (
            self._encode(words.filter(is_first).to_pylist()),
            self._encode_later(words.filter(~is_first).to_pylist()),
        )
        return interleaved([(np.flatnonzero(is_first), firsts), (np.flatnonzero(~is_first), later)])

    def _encode_later(self, words: list[str]) -> Encoded:
        """As they come out after another word. Many go into one text, unless one ends where no cut could be."""
        table, texts, members = self._kinds.table, [], [0]
        ends = np.frombuffer("".join([word[-1] for word in words]).encode("utf-32-le"), np.uint32)
        for stop in np.union1d(1 + np.flatnonzero(table[ends] != TAME), [*range(256, len(words), 256), len(words)]):
            texts.append("".join(["a", *words[members[-1] : stop]]))
            members.append(stop)
        lengths, ids, spans = self._encode(texts)
        bases = offsets_of(np.fromiter(map(len, words), np.int64))
        own = ranges(offsets_of(lengths)[:-1] + self._lead, lengths - self._lead)
        text = owners(lengths)[own]
        spans = spans[own] + (bases[members[:-1]] - 1)[text, None]
        word = np.minimum(count_up_to(bases, spans[:, 0]), np.array(members[1:])[text]) - 1
        return np.bincount(word, minlength=len(words)), ids[own], spans - bases[word, None]

    def _kind_of(self, character: str) -> int:
        """A tame character is still there once it is normalised, and is no kind of space."""
        category, probe = unicodedata.category(character)[0], f"a{character}a"
        normal = self._normaliser.normalize_str(probe) if self._normaliser is not None else probe
        if category not in "LNPSM" or "▁" in normal or len(normal.split()) > 1:
            return WILD
        return MARK if category == "M" else TAME if len(normal) == 3 and not _JOINS.match(character) else WILD
