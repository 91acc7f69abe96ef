"""Keep only the words and records that a study needs, before any is tokenized."""

import unicodedata
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, compress

import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from layertap_engine.config.choices import Match, find_name, split_where
from layertap_engine.config.options import Reading
from layertap_engine.system.errors import InputError
from .block import column_name
from .cells import FEATURE_COLUMNS, has_features, has_value, split_feature, value_of
from .control_tokens import literal
from .record import Content, Record, Span, Turn
from .words import Rule, locate_words

_GROUP_CHARACTERS = 1 << 18
_MAX_PATTERN = 20_000

_WordTest = tuple[Sequence[object] | None, Callable[[object], bool]]
"""The labels to test, or None for the words themselves, and the test."""


class Filter:
    """Applies --words, --match, --where and --max-per-word to records."""

    def __init__(self, reading: Reading, rule: Rule) -> None:
        self._reading, self._rule = reading, rule
        self._where = split_where(reading.where)
        self._wanted = {self._key(word): word for word in reading.words}
        self._hits: Counter[str] = Counter()
        self._columns = {"text": "text", "source": "source"}
        """Every column met so far. The key is its name in the store, and the value its name in the input."""

    @property
    def unmatched(self) -> tuple[str, ...]:
        """The wanted words that have not occurred so far."""
        return tuple(word for key, word in self._wanted.items() if not self._hits[key])

    @property
    def is_idle(self) -> bool:
        """Whether no filter was asked for, so that everything is kept."""
        return not (self._wanted or self._where or self._reading.max_per_word)

    @property
    def findings(self) -> tuple[Counter[str], dict[str, str]]:
        """How often each wanted word has occurred, and the columns that have been met."""
        return self._hits, self._columns

    def absorb(self, hits: Counter[str], columns: dict[str, str]) -> None:
        """Add the `findings` of the filter that read the next raw block."""
        self._hits.update(hits)
        self._columns |= columns

    def apply(self, records: Iterator[Record]) -> Iterator[Record]:
        """Yield the records that have something to keep, with their kept words marked."""
        reading = self._reading
        if self.is_idle:
            yield from records
            return
        if self._where or reading.match == "lemma":
            records = map(self._note_columns, records)
        hits = (hit for record in self._screen(records) if (hit := self._mark(record)))
        if reading.max_per_word:
            yield from _sample(hits, reading.max_per_word, reading.seed)
        else:
            yield from (record for record, _ in hits)

    def check(self) -> None:
        """Raise if a flag names a column that no record had. Call this after the last record."""
        needed = list(self._where)
        if self._reading.match == "lemma" and not self.is_idle:
            needed.append("lemma")
        for name in needed:
            if not (find_name(name, self._columns) or split_feature(name, self._columns)):
                known = ", ".join(self._columns)
                flag = "--where" if name in self._where else "--match"
                raise InputError(f'The input has no column named "{name}". It has: {known}. Check {flag}.')

    def _key(self, word: str) -> str:
        return word_key(word, self._reading.match)

    def _note_columns(self, record: Record) -> Record:
        pieces: list[Span | Turn] = [*(record.spans or ()), *record.turns]
        for name in chain(record.labels, record.columns, *(piece.labels for piece in pieces)):
            self._columns.setdefault(column_name(name), name)
        return record

    def _screen(self, records: Iterator[Record]) -> Iterator[Record]:
        """Drop the records that cannot hold a wanted word. One search over many texts is far faster than splitting."""
        pattern = "|".join(map(literal, self._wanted))
        if not 0 < len(pattern) < _MAX_PATTERN or self._reading.match == "lemma":
            yield from records
            return
        while True:
            group, texts, size = [], [], 0
            for record in records:
                group.append(record)
                texts.append(self._key(_joined(record.content) + " " + _joined(record.pair or "")))
                size += len(texts[-1]) + 100  # Even an empty record takes memory.
                if size >= _GROUP_CHARACTERS:
                    break
            if not group:
                return
            yield from compress(group, pc.match_substring_regex(pa.array(texts), pattern).to_pylist())

    def _test_for(self, wanted: str, values: Sequence[str]) -> tuple[str | None, Callable[[object], bool]]:
        """Return the column that a clause of --where reads, and a function that says whether a cell passes."""
        if feature := split_feature(wanted, self._columns):
            return feature[0], partial(_accepts_feature, feature=feature[1], wanted=values)
        if values and find_name(wanted, FEATURE_COLUMNS):
            return find_name(wanted, self._columns), partial(_accepts_features, wanted=values)
        return find_name(wanted, self._columns), partial(_accepts, wanted=values)

    def _mark(self, record: Record) -> tuple[Record, list[str]] | None:
        """Mark the record's kept words. Returns it with its words' keys, or None if it has nothing to keep."""
        word_tests = self._apply_where(record)
        if word_tests is None:
            return None
        if not (word_tests or self._wanted or self._reading.max_per_word):
            return record, []
        words, starts = [], []
        for content in (record.content, record.pair or ""):
            text, spans = locate_words(content, self._rule)
            words += [text[start:end] for start, end in spans]
            starts += [start for start, _ in spans]
        matched: Sequence[object] = words
        if self._reading.match == "lemma":
            matched = record.labels.get(find_name("lemma", record.labels) or "", [None] * len(words))
        keys = [self._key("" if one is None else str(one)) for one in matched]
        kept = [key in self._wanted for key in keys] if self._wanted else [True] * len(keys)
        for labels, accepts in word_tests:
            kept = [keep and accepts(label) for keep, label in zip(kept, labels or words, strict=True)]
        if any(turn.kept is False for turn in record.turns):
            bounds = [turn.start for turn in record.turns]
            turns = (record.turns[bisect_right(bounds, start) - 1] for start in starts)
            kept = [keep and bool(turn.kept) for keep, turn in zip(kept, turns, strict=True)]
        if self._wanted:
            self._hits.update(compress(keys, kept))
        record.kept = kept
        return (record, keys) if any(kept) else None

    def _apply_where(self, record: Record) -> list[_WordTest] | None:
        """Apply the clauses of --where that concern the whole record, its spans or its messages.

        Returns None if the record fails them, and otherwise the tests that its words must still pass.
        """
        word_tests: list[_WordTest] = []
        for wanted, values in self._where.items():
            column, accepts = self._test_for(wanted, values)
            if column == "source" and "input_source" in self._columns:
                column = "input_source"
            name = self._columns.get(column or "", "")
            if record.spans and (column == "text" or any(name in span.labels for span in record.spans)):
                for span in record.spans:
                    if column == "text":  # Spaces are ignored, since the text's spacing is decided later.
                        text = _joined((record.content, record.pair or "")[span.segment])
                        span.kept &= not values or _unspaced(text[span.start : span.end]) in map(_unspaced, values)
                    else:
                        span.kept &= accepts(span.labels.get(name))
                if not any(span.kept for span in record.spans):
                    return None
            elif column != "text" and any(name in turn.labels for turn in record.turns):
                for turn in record.turns:
                    turn.kept = turn.kept is not False and accepts(turn.labels.get(name))
                if not any(turn.kept for turn in record.turns):
                    return None
            elif column == "text" or name in record.labels:
                word_tests.append((None if column == "text" else record.labels[name], accepts))
            elif not accepts(record.source if column == "source" else record.columns.get(name)):
                return None
        return word_tests


def word_key(word: str, match: Match) -> str:
    """Return the form by which a word is matched. Unless `match` is "exact", that is case-folded and in NFC."""
    return word if match == "exact" else unicodedata.normalize("NFC", word.casefold())


def _joined(content: Content) -> str:
    return content if isinstance(content, str) else " ".join(content)


def _accepts(value: object, wanted: Sequence[str]) -> bool:
    """Return whether there is a value and, if any are `wanted`, it is written like one of them."""
    if value is None or not wanted:
        return value is not None
    if isinstance(value, list):
        return any(_accepts(one, wanted) for one in value)
    if isinstance(value, bool):
        return str(value).lower() in map(str.lower, wanted)
    return str(value) in wanted or (isinstance(value, float) and str(value).removesuffix(".0") in wanted)


def _unspaced(text: str) -> str:
    return "".join(text.split())


def _accepts_features(cell: object, wanted: Sequence[str]) -> bool:
    return _accepts(cell, wanted) or any(has_features(cell, one) for one in wanted)


def _accepts_feature(cell: object, feature: str, wanted: Sequence[str]) -> bool:
    value = value_of(cell, feature)
    return any(has_value(value, one) for one in wanted) if wanted else value is not None


def _sample(hits: Iterable[tuple[Record, list[str]]], size: int, seed: int) -> Iterator[Record]:
    """Keep a uniform sample of each word's occurrences, by reservoir sampling.

    The random draws come from a hash of the word, so other words do not change a word's sample.
    """
    reservoirs: dict[str, list[tuple[Record, int]]] = {}
    seen: Counter[str] = Counter()
    for record, keys in hits:
        for place in compress(range(len(keys)), record.kept or ()):
            key = keys[place]
            reservoir = reservoirs.setdefault(key, [])
            seen[key] += 1
            if len(reservoir) < size:
                reservoir.append((record, place))
            elif (slot := xxhash.xxh3_64_intdigest(f"{seed} {seen[key]} {key}".encode()) % seen[key]) < size:
                reservoir[slot] = record, place
    chosen: dict[int, tuple[Record, set[int]]] = {}
    for record, place in chain.from_iterable(reservoirs.values()):
        chosen.setdefault(record.number, (record, set()))[1].add(place)
    for number in sorted(chosen):
        record, places = chosen[number]
        record.kept = [place in places for place in range(len(record.kept or ()))]
        yield record
