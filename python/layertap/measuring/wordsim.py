"""Score vectors against people's ratings of word pairs."""

import csv
import logging
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from layertap.measuring.isotropy import correlation
from layertap.measuring.results import Coverage
from layertap.vocabulary import Vocabulary
from layertap_engine.corpus.paths import PathLike
from layertap_engine.corpus.record import Fault
from layertap_engine.corpus.source import Source
from layertap_engine.errors import InputError
from layertap_kernels.arrays import Doubles, Ints
from layertap_kernels.cosines import unit_rows

_SHAPE = "Each line needs two words and then a rating, with tabs, semicolons, commas or spaces between them."
_FEWEST_PAIRS = 3

log = logging.getLogger("layertap")


@dataclass(frozen=True)
class Ratings:
    file: str
    pairs: list[tuple[str, str]]
    scores: list[float]

    @classmethod
    def read(cls, path: PathLike) -> Self:
        """The rating is the first number after the two words. A first line without one is a header."""
        name, pairs, scores = os.fspath(path), [], []
        delimiter, column = "", None
        for number, line in Source(Path(name).expanduser(), name, None).lines():
            if isinstance(line, Fault):
                raise InputError(f"{name}, line {number} is not a line of UTF-8 text. {_SHAPE}")
            if not line.strip(" \t;,") or line.startswith("#"):
                continue
            first, delimiter = not delimiter, delimiter or next((one for one in "\t;," if one in line), " ")
            fields = _split(line, delimiter)
            column = column or next((at for at in range(2, len(fields)) if _number(fields[at]) is not None), None)
            if column and column < len(fields) and (score := _number(fields[column])) is not None:
                pairs.append((fields[0], fields[1]))
                scores.append(score)
            elif not first:
                raise InputError(f"{name}, line {number} has no rating. {_SHAPE}")
        if not pairs:
            raise InputError(f"{name} has no pair of words. {_SHAPE}")
        return cls(name, pairs, scores)


class WordSimilarity:
    """A word's vector is its mean over all occurrences."""

    def __init__(self, files: Sequence[Ratings], vocabulary: Vocabulary) -> None:
        self._covered: dict[str, tuple[Ints, Doubles]] = {}
        for file in files:
            words = np.array([list(map(vocabulary.number, pair)) for pair in file.pairs])
            found = (words >= 0).all(axis=1)
            self._covered[file.file] = words[found], _ranks(np.array(file.scores)[found])
            if found.sum() < _FEWEST_PAIRS:
                log.warning("Only %d pairs of %s occur, which is too few to score.", found.sum(), file.file)
        self.coverage = tuple(Coverage(one.file, len(one.pairs), len(self._covered[one.file][0])) for one in files)
        self.words = np.unique([word for pairs, _ in self._covered.values() for word in pairs.flat]).astype(np.int64)
        self.slots = vocabulary.slots(self.words)

    def score(self, sums: Doubles) -> dict[str, float]:
        """Spearman's rho for each file, from the sum of the vectors of each of `words`."""
        units, scores = unit_rows(sums.astype(np.float32)), {}
        for file, (pairs, ranks) in self._covered.items():
            cosines = np.vecdot(*units[self.slots[pairs.T]])
            scores[file] = correlation(_ranks(cosines), ranks) if len(pairs) >= _FEWEST_PAIRS else np.nan
        return scores


def _split(line: str, delimiter: str) -> list[str]:
    if delimiter == " ":
        return line.split()
    try:
        return [field.strip() for field in next(csv.reader([line], delimiter=delimiter))]
    except csv.Error:
        return []


def _number(field: str) -> float | None:
    try:
        value = float(field.replace(",", "."))
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def _ranks(values: Doubles) -> Doubles:
    """Ties share their mean rank."""
    _, owners, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray((np.cumsum(counts) - (counts - 1) / 2)[owners])
