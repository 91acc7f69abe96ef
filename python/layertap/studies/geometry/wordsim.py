"""Word similarity: read people's ratings of word pairs, and correlate them with the cosines of the words' vectors."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa

from layertap.views.vocabulary import Vocabulary
from layertap_engine.config.choices import PathLike
from layertap_engine.corpus.cells import numbers_in
from layertap_engine.corpus.side_table import SideTable
from layertap_engine.system.errors import InputError, log
from layertap_kernels.arrays import Doubles, Ints
from layertap_kernels.cosines import unit_rows
from .results import Coverage

_RATING_NAME = re.compile(r"score|rating|sim|related|mean|gold|human", re.IGNORECASE)
_UNNAMED_COLUMN = re.compile(r"column_\d+")
_MIN_PAIRS = 3


@dataclass(frozen=True)
class Ratings:
    """The word pairs of one file, and the rating of each."""

    file: str
    pairs: list[tuple[str, str]]
    scores: list[float]

    @classmethod
    def read(cls, path: PathLike) -> Self:
        """Read a table. Its first two columns that do not hold numbers are the words."""
        file = os.fspath(path)
        table = SideTable.read(path, file, key=None)
        names = table.columns.column_names
        cells = {name: table.columns[name].combine_chunks().cast(pa.string()).fill_null("") for name in names}
        numbers = {name: numbers_in([cells[name]]) for name in names}
        number_columns = [name for name in names if np.isfinite(numbers[name]).mean() >= 0.5]
        text_columns = [name for name in names if name not in number_columns and any(cells[name].to_pylist())]
        if len(text_columns) < 2 or not number_columns:
            raise InputError(f"{file} does not have two columns of words and one of numbers. Give each row all three.")
        first, second = text_columns[:2]
        rating = _rating_column(file, number_columns, names[names.index(second) :])
        if len(names) > 3:
            log.info("%s: the words are in %s and %s, and the rating is in %s.", file, first, second, rating)

        first_words = [word.strip() for word in cells[first].to_pylist()]
        second_words = [word.strip() for word in cells[second].to_pylist()]
        pairs = list(zip(first_words, second_words, strict=True))
        for row, (pair, score) in enumerate(zip(pairs, numbers[rating], strict=True)):
            if not np.isfinite(score):
                given = cells[rating][row].as_py()
                raise InputError(f"{table.place(row)} has the rating {given!r:.40}. Give a number, or drop the row.")
            if not all(pair):
                raise InputError(f"{table.place(row)} lacks one of its two words. Give both, or drop the row.")
        return cls(file, pairs, numbers[rating].tolist())


def _rating_column(file: str, number_columns: Sequence[str], after_words: Sequence[str]) -> str:
    """Return the column of numbers that has a rating's name or, without a header, the first one after the words."""
    named = [name for name in number_columns if not _UNNAMED_COLUMN.fullmatch(name)]
    if not named:
        return next((name for name in number_columns if name in after_words), number_columns[-1])
    if len(named) == 1:
        return named[0]
    for name in named:
        if _RATING_NAME.search(name):
            return name
    listed = ", ".join(named)
    raise InputError(f"{file} has several columns of numbers: {listed:.80}. Call the one with the ratings score.")


class WordSimilarity:
    """Scores the rated pairs whose words both occur in a store. A word's vector is its mean over all occurrences."""

    def __init__(self, files: Sequence[Ratings], vocabulary: Vocabulary) -> None:
        self._covered: dict[str, tuple[Ints, Doubles]] = {}
        """For each file, the word numbers of the pairs that occur, and the ranks of their ratings."""
        coverage = []
        for ratings in files:
            pairs = np.array([[vocabulary.number(word) for word in pair] for pair in ratings.pairs])
            both_occur = (pairs >= 0).all(axis=1)
            count = int(both_occur.sum())
            self._covered[ratings.file] = pairs[both_occur], _ranks(np.array(ratings.scores)[both_occur])
            coverage.append(Coverage(ratings.file, len(ratings.pairs), count))
            if count < _MIN_PAIRS:
                log.warning("Only %d pairs of %s occur, which is too few to score.", count, ratings.file)
        self.coverage = tuple(coverage)
        self.words = np.unique([word for pairs, _ in self._covered.values() for word in pairs.flat]).astype(np.int64)
        """The numbers of the words whose vectors are needed."""
        self.slots = vocabulary.slots(self.words)
        """For each word of the vocabulary, its position in `words`, or -1."""

    def score(self, sums: Doubles) -> dict[str, float]:
        """Return Spearman's rho for each file, given the sum of the vectors of each of `words`."""
        units = unit_rows(sums.astype(np.float32))
        scores = {}
        for file, (pairs, rating_ranks) in self._covered.items():
            first, second = units[self.slots[pairs.T]]
            cosines = np.vecdot(first, second)
            scores[file] = correlation(_ranks(cosines), rating_ranks) if len(pairs) >= _MIN_PAIRS else np.nan
        return scores


def _ranks(values: Doubles) -> Doubles:
    from scipy.stats import rankdata  # importing it takes half a second, and most runs have no ratings

    return np.asarray(rankdata(values), np.float64)


def correlation(first: Doubles, second: Doubles) -> float:
    """Return Pearson's r, or NaN if either series is constant."""
    first, second = first - first.mean(), second - second.mean()
    spread = np.linalg.norm(first) * np.linalg.norm(second)
    return float(np.clip(first @ second / spread, -1, 1)) if spread > 1e-12 else np.nan
