"""Count a store's distinct words, and find the rows of each."""

import difflib
from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from layertap_engine.config.choices import Match, find_name
from layertap_engine.corpus.filters import word_key
from layertap_engine.system.errors import InputError
from layertap_kernels.arrays import Ints
from .view import View

SCAN_ROWS = 1 << 16
"""How many rows to scan at a time when no vectors are read."""


class Vocabulary:
    """The distinct words of a view's valid rows, or `only` some of them, numbered from the most frequent.

    `match` says which spellings count as one word. Memory grows with the number of words, and not of rows.
    """

    def __init__(self, view: View, match: Match, only: Iterable[str] | None = None) -> None:
        if not (column := find_name("lemma" if match == "lemma" else "text", view.row_columns)):
            raise InputError(f"{view.name} has no lemma column. Use --match casefold, or extract a treebank.")
        self.view, self.match, self.column = view, match, column
        wanted = None if only is None else {word_key(word, match) for word in only}
        forms: Counter[str] = Counter()
        self.rows = 0
        """The number of valid rows, including those of words that were left out."""
        for _, batch in view.walk([column], SCAN_ROWS):
            self.rows += len(batch)
            texts, sizes = pc.value_counts(batch[column].cast(pa.large_string()).drop_null()).flatten()
            for form, size in zip(texts.to_pylist(), sizes.to_pylist(), strict=True):
                if wanted is None or word_key(form, match) in wanted:
                    forms[form] += size
        counts: Counter[str] = Counter()
        spellings: dict[str, str] = {}
        for form in sorted(forms, key=lambda form: (-forms[form], form)):
            key = word_key(form, match)
            counts[key] += forms[form]
            spellings.setdefault(key, form)
        keys = sorted(counts, key=lambda key: (-counts[key], key))
        self.words = [spellings[key] for key in keys]
        """The words, each in its most frequent spelling."""
        self.counts = np.array([counts[key] for key in keys], np.int64)
        self._by_key = {key: number for number, key in enumerate(keys)}
        self._by_form = {form: self.number(form) for form in forms}

    def __len__(self) -> int:
        return len(self.words)

    def seen(self, times: int) -> int:
        """Return how many words occur at least so many `times`. Those words have the lowest numbers."""
        return int(np.count_nonzero(self.counts >= times))

    def number(self, word: str) -> int:
        """Return a word's number, or -1 if it does not occur."""
        return self._by_key.get(word_key(word, self.match), -1)

    def require(self, word: str, flag: str) -> int:
        """Return the number of a word that the user gave with a `flag`, or raise an error that suggests others."""
        if (number := self.number(word)) < 0:
            commonest = {one.lower(): one for one in Vocabulary(self.view, self.match).words[:50_000]}
            close = [commonest[one] for one in difflib.get_close_matches(word.lower(), commonest, cutoff=0.75)]
            remedy = f"Did you mean {' or '.join(close)}?" if close else f"Check {flag}, --match and --where."
            if (unit := self.view.options.unit) != "word":
                remedy = f"Its rows are {unit}s. {remedy if close else 'Extract with --unit word.'}"
            raise InputError(f'{self.view.name} has no row for "{word}". {remedy}')
        return number

    def numbers(self, batch: pa.RecordBatch) -> Ints:
        """Return the number of each row's word, or -1 if the vocabulary lacks it."""
        encoded = batch[self.column].cast(pa.large_string()).dictionary_encode()
        known = np.array([*(self._by_form.get(form, -1) for form in encoded.dictionary.to_pylist()), -1], np.int64)
        return known.take(np.asarray(encoded.indices.fill_null(-1)))

    def slots(self, words: Ints) -> Ints:
        """Return a lookup table from a word's number to its index in `words`. Other words, and -1, map to -1."""
        slots = np.full(len(self) + 1, -1)
        slots[words] = np.arange(len(words))
        return slots

    def occurrences(self, words: Ints) -> Iterator[tuple[Ints, Ints]]:
        """Yield the rows of some `words` in blocks: their numbers in the whole store, and their indices in `words`."""
        slots = self.slots(words)
        for rows, batch in self.view.walk([self.column], SCAN_ROWS):
            found = slots[self.numbers(batch)]
            yield rows[found >= 0], found[found >= 0]

    def all_occurrences(self) -> tuple[Ints, Ints]:
        """Return the numbers of all the rows whose word is in the vocabulary, and the number of each row's word."""
        empty = np.empty(0, np.int64)
        found = [(empty, empty), *self.occurrences(np.arange(len(self)))]
        return np.concatenate([rows for rows, _ in found]), np.concatenate([words for _, words in found])
