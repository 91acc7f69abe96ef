"""Sample the texts in which some words occur in each period, so that no two texts of a word depend on each other.

A text is a record, or all the records that share a value of --group-by. Of records that are copies of each other, one
is kept. Every random choice is a hash of the seed and of what is chosen, so a word's sample depends neither on the
other words nor on the store's parts. No vector is read, and no array is as long as the store.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import xxhash

from layertap.views.view import View
from layertap.views.vocabulary import Vocabulary
from layertap_kernels.arrays import Bools, Floats, Ints
from layertap_kernels.cosines import add_rows
from layertap_kernels.ragged import group_bounds, lengths_of, owners, places
from .periods import Periods, encode_column, encode_values

_TEXTS_PER_WORD, _TEXTS_PER_PERIOD = 1000, 40
"""By default, a word's periods share the first number of texts equally, but each may have the second."""
_OCCURRENCES_PER_TEXT = 20
_MIN_PENDING = 1 << 18
"""The sample is thinned once this many occurrences have been added, and at least as many as it has."""


@dataclass(frozen=True)
class Sampling:
    min_texts: int
    """A word is measured in the periods in which it has so many texts, if there are two such periods."""
    seed: int
    max_texts: int | None = None
    """The most texts that a word keeps in each period."""
    group_by: str | None = None

    def size(self, periods: int) -> int:
        return self.max_texts or max(_TEXTS_PER_WORD // periods, _TEXTS_PER_PERIOD, 2 * self.min_texts)


@dataclass(frozen=True, eq=False)
class Usages:
    """The sampled occurrences of one word."""

    rows: Ints
    """Each occurrence's row in the whole store, in ascending order."""
    texts: Ints
    """Each occurrence's text. The texts are numbered from 0."""
    text_periods: Ints
    """Each text's period."""

    def text_means(self, values: Floats) -> Floats:
        """Given a row of `values` for each occurrence, return their mean in each text."""
        sums = np.zeros((len(self.text_periods), values.shape[1]))
        add_rows(values, self.texts, sums)
        return np.asarray(sums / np.bincount(self.texts)[:, None], np.float32)


@dataclass(frozen=True, eq=False)
class Sample:
    usages: dict[int, Usages]
    """The words that can be measured, by their number in the vocabulary."""
    counts: dict[int, Ints]
    """How often each word occurs in each period, before any sampling."""
    copies: int
    """How many records were left out as copies of others."""
    undated: int
    """How many rows were left out because they have no period."""


class _Occurrences(NamedTuple):
    """Some rows of a store. `words` are indices into the wanted words, and `texts` are hashes."""

    rows: Ints
    words: Ints
    periods: Ints
    texts: Ints

    @classmethod
    def joined(cls, pieces: Sequence[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*pieces, strict=True)))

    def take(self, chosen: Ints | Bools | slice) -> Self:
        return type(self)(*(column[chosen] for column in self))


def sample_usages(vocabulary: Vocabulary, words: Ints, periods: Periods, sampling: Sampling) -> Sample:
    """Sample the texts of some `words`, which are numbers in the vocabulary."""
    scanner = _Scanner(vocabulary, periods, sampling)
    size = sampling.size(len(periods.names))
    counts = np.zeros((len(words), len(periods.names)), np.int64)
    pieces: list[_Occurrences] = []
    for found, is_original in scanner.occurrences(words):
        np.add.at(counts, (found.words, found.periods), 1)
        pieces.append(found.take(is_original))
        kept, *pending = (len(piece.rows) for piece in pieces)
        if sum(pending) >= max(kept, _MIN_PENDING):
            pieces = [_thinned(_Occurrences.joined(pieces), size, sampling.seed)]
    sample = _one_period_for_each_text(_thinned(_Occurrences.joined(pieces), size, sampling.seed), sampling.seed)

    usages = {}
    sample = sample.take(np.lexsort((sample.rows, sample.words)))
    for start, stop in pairwise(group_bounds(sample.words).tolist()):
        if own := _usages_of_word(sample.take(slice(start, stop)), sampling.min_texts):
            usages[int(words[sample.words[start]])] = own
    return Sample(usages, dict(zip(words.tolist(), counts, strict=True)), scanner.copies, scanner.undated)


class _Scanner:
    """Reads the columns that sampling needs, one part at a time. It first finds the records that are copies."""

    def __init__(self, vocabulary: Vocabulary, periods: Periods, sampling: Sampling) -> None:
        self._vocabulary, self._periods, self._sampling = vocabulary, periods, sampling
        self._view = vocabulary.view
        self._hash = partial(hash_text, seed=sampling.seed)
        self.undated = 0
        self._copies = self._find_copies()
        self.copies = len(self._copies)

    def occurrences(self, words: Ints) -> Iterator[tuple[_Occurrences, Bools]]:
        """Yield each part's occurrences of the `words` that have a period, and which of them are not in a copy."""
        view, vocabulary, group_by = self._view, self._vocabulary, self._sampling.group_by
        slots = vocabulary.slots(words)

        def slots_of(cells: pa.Array) -> Ints:
            return slots[vocabulary.numbers(pa.record_batch([cells], [vocabulary.column]))]

        slots_by_part = view.map_column(vocabulary.column, slots_of, of_records=False)
        no_groups = (np.full(size, -1) for size in view.sizes)
        groups_by_part = encode_column(view, group_by, "group-by", self._hash) if group_by else no_groups
        first_row = 0
        for part, found, groups in zip(self._parts(), slots_by_part, groups_by_part, strict=True):
            valid, periods, records, texts = part
            rows = first_row + np.arange(len(valid))
            wanted = valid & (periods >= 0) & (found >= 0)
            occurrences = _Occurrences(rows, found, periods, np.where(groups == -1, texts, groups))
            yield occurrences.take(wanted), ~np.isin(records[wanted], self._copies)
            first_row += len(valid)

    def _find_copies(self) -> Ints:
        """Return the records to leave out. Of those that are alike, a random one is kept, whatever its period.

        Records with the same text are not alike if their rows begin elsewhere, as when each marks another word of it.
        """
        keys, numbers = [], []
        for (valid, periods, records, texts), starts in zip(self._parts(), _integers(self._view, "start"), strict=True):
            self.undated += int(np.count_nonzero(valid & (periods < 0)))
            rows = np.flatnonzero(valid & (periods >= 0))
            first_rows = rows[group_bounds(records[rows])[:-1]]
            keys.append(texts[first_rows] ^ starts[first_rows])
            numbers.append(records[first_rows])
        all_keys, all_numbers = np.concatenate(keys), np.concatenate(numbers)
        order = np.lexsort((_draws(all_numbers, self._sampling.seed), all_keys))
        return np.sort(np.delete(all_numbers[order], group_bounds(all_keys[order])[:-1]))

    def _parts(self) -> Iterator[tuple[Bools, Ints, Ints, Ints]]:
        """Yield, for each row of a part: whether it is a valid row of the view, its period, record and text's hash."""
        view = self._view
        hashes = [
            view.map_column(name, partial(encode_values, code=self._hash), of_records=True)
            for name in ("text", "text_pair")
            if name in view.record_columns
        ]
        columns = zip(
            _integers(view, "n_tokens"), self._periods.by_part(), _integers(view, "record"), *hashes, strict=True
        )
        for part, (tokens, periods, records, *texts) in enumerate(columns):
            yield view.mask_of(part) & (tokens > 0), periods, records, sum(texts[1:], texts[0])


def hash_text(text: str, seed: int) -> int:
    """Return a hash of 62 bits, so that two can be added."""
    return xxhash.xxh3_64_intdigest(text.encode(), seed) >> 2


def _integers(view: View, column: str) -> Iterator[Ints]:
    return view.map_column(column, lambda cells: np.asarray(cells, np.int64), of_records=False)


def _draws(values: Ints, seed: int) -> Ints:
    """Return a random number for each value, which depends only on the value and the seed. This is SplitMix64."""
    bits = (values.astype(np.uint64) + np.uint64(hash_text("", seed))) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    return np.asarray(bits ^ (bits >> 31)).view(np.int64)


def _run_lengths(*columns: Ints) -> Ints:
    """Return the length of each run of rows that agree in all the `columns`."""
    differs = np.logical_or.reduce([np.diff(column, prepend=column[:1]) != 0 for column in columns])
    return lengths_of(group_bounds(np.cumsum(differs)))


def _thinned(found: _Occurrences, size: int, seed: int) -> _Occurrences:
    """Keep the `size` texts that draw the lowest numbers for each word and period, and some occurrences in each."""
    text_draws = _draws(found.texts ^ found.periods, seed)
    found = found.take(np.lexsort((_draws(found.rows, seed), text_draws, found.periods, found.words)))
    text_sizes = _run_lengths(found.words, found.periods, found.texts)
    texts = found.take(np.cumsum(text_sizes) - 1)
    text_ranks = places(_run_lengths(texts.words, texts.periods))
    return found.take((text_ranks[owners(text_sizes)] < size) & (places(text_sizes) < _OCCURRENCES_PER_TEXT))


def _one_period_for_each_text(found: _Occurrences, seed: int) -> _Occurrences:
    """Where a text has a word in several periods, keep only the period of a random one of those occurrences."""
    found = found.take(np.lexsort((_draws(found.rows, seed), found.texts, found.words)))
    text_sizes = _run_lengths(found.words, found.texts)
    chosen = found.periods[np.cumsum(text_sizes) - text_sizes]
    return found.take(found.periods == np.repeat(chosen, text_sizes))


def _usages_of_word(found: _Occurrences, min_texts: int) -> Usages | None:
    """Leave out the periods that have too few texts. Return None unless two periods are left."""
    _, first_rows = np.unique(found.texts, return_index=True)
    has_enough = np.bincount(found.periods[first_rows]) >= min_texts
    if np.count_nonzero(has_enough) < 2:
        return None
    found = found.take(has_enough[found.periods])
    _, first_rows, texts = np.unique(found.texts, return_index=True, return_inverse=True)
    return Usages(found.rows, texts, found.periods[first_rows])
