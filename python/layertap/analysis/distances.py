"""How far apart a word's periods are. docs/change.md defines the measures.

Throughout, a text's vector is the mean of its occurrences' unit vectors. So the product of two texts' vectors is the
mean cosine between an occurrence in one and an occurrence in the other.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import entr

from layertap_kernels.arrays import Doubles, Floats, Ints
from layertap_kernels.cosines import UnitSums


@dataclass(frozen=True, eq=False)
class Distances:
    """Cosine distances within and between the periods in which a word has texts. Each text counts the same."""

    periods: Ints
    """Those periods, in order. The other arrays have an entry for each."""
    counts: Ints
    """The number of texts."""
    means: Doubles
    """The mean of the texts' vectors."""
    within: Doubles
    """The mean distance between two different texts."""

    @classmethod
    def of(cls, texts: Floats, text_periods: Ints) -> Self:
        periods, indices = np.unique(text_periods, return_inverse=True)
        sums = UnitSums(len(periods), texts.shape[1])
        sums.add(texts, indices)
        return cls(periods, sums.counts, sums.sums / sums.counts[:, None], 1 - sums.within())

    @property
    def between(self) -> Doubles:
        """The mean distance between a text of one period and a text of another: the average pairwise distance."""
        return 1 - self.means @ self.means.T

    @property
    def scores(self) -> Doubles:
        """The distance between two periods, less the mean of the distances within them.

        Whatever the numbers of texts, its expectation is half the squared distance between the periods' true means.
        """
        scores = self.between - (self.within[:, None] + self.within) / 2
        np.fill_diagonal(scores, 0)
        return scores

    @property
    def between_means(self) -> Doubles:
        """The cosine distance between the means of two periods. A mean of zero has no direction, and a cosine of 0."""
        lengths = np.linalg.norm(self.means, axis=1, keepdims=True)
        directions = self.means / np.where(lengths > 0, lengths, 1)
        return np.asarray(np.maximum(1 - directions @ directions.T, 0))


def sense_divergences(shares: Doubles) -> Doubles:
    """Return the Jensen-Shannon divergence, in bits, between every two rows of `shares`, which is (periods, senses)."""
    own = entr(shares).sum(axis=1)
    mixed = np.array([entr((row + shares) / 2).sum(axis=1) for row in shares])
    return np.asarray(np.clip((mixed - (own[:, None] + own) / 2) / np.log(2), 0, 1))


def mean_over_pairs(matrix: Doubles) -> float:
    """Return the mean of a measure over all pairs of different periods."""
    return float((matrix.sum() - matrix.trace()) / (matrix.size - len(matrix)))
