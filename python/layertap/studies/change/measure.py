"""Measure the words in one space: their distances, senses and tests, and the shift that they have in common."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from layertap.analysis.clusters import by_linkage
from layertap.analysis.distances import Distances, mean_over_pairs, sense_divergences
from layertap.analysis.usages import Sample, hash_text
from layertap_kernels.arrays import Doubles, Floats, Ints
from layertap_kernels.cosines import add_rows, unit_rows
from .by_word import UnitsOf
from .results import WordChange, WordPeriod
from .significance import Significance, permutation_test

_CLUSTERED_ROWS = 500
"""So many of a word's occurrences are clustered. The others join the nearest centre."""


@dataclass(frozen=True, eq=False)
class WordMeter:
    """Its methods take a word's number in the vocabulary. Threads may share it."""

    sample: Sample
    spellings: Sequence[str]
    period_names: Sequence[str]
    units_of: UnitsOf
    seed: int
    tick: Callable[[float], None]
    shift: Floats | None = None
    """What is taken off every unit vector, as (periods, width)."""

    def without_shift(self, controls: Sequence[int]) -> Self:
        """Return a meter that takes off the shift of the `controls`, which must all have the same periods.

        A word's shift in a period is its mean there, less the mean of its periods. The median of those shifts is not
        moved by a few words that do change. The mean of all rows would also move when only the words' frequencies do.
        """
        found = [self._distances(word) for word in controls]
        shift = np.zeros((len(self.period_names), found[0].means.shape[1]), np.float32)
        shift[found[0].periods] = np.median([one.means - one.means.mean(axis=0) for one in found], axis=0)
        return replace(self, shift=shift)

    def score(self, word: int) -> float:
        self.tick(1)
        return mean_over_pairs(self._distances(word).scores)

    def score_and_p(self, word: int, permutations: int) -> tuple[float, float]:
        usages = self.sample.usages[word]
        texts = usages.text_means(self._units(word))
        return mean_over_pairs(Distances.of(texts, usages.text_periods).scores), self._test(word, texts, permutations).p

    def describe(self, word: int, permutations: int) -> WordChange:
        """Take every measure of a word. Its `q` is its `p`, until it is corrected for the other words."""
        usages, counts = self.sample.usages[word], self.sample.counts[word]
        units = self._units(word)
        texts = usages.text_means(units)
        distances = Distances.of(texts, usages.text_periods)
        scores = distances.scores
        shares = self._sense_shares(word, units, distances.periods)
        p, chance = self._test(word, texts, permutations)
        self.tick(1)
        periods = tuple(
            WordPeriod(
                name=self.period_names[period],
                count=int(counts[period]),
                texts=int(distances.counts[index]),
                spread=float(distances.within[index]),
                from_first=float(scores[0, index]),
                shares=tuple(shares[index].tolist()),
            )
            for index, period in enumerate(distances.periods)
        )
        return WordChange(
            word=self.spellings[word],
            score=mean_over_pairs(scores),
            p=p,
            q=p,
            chance=chance,
            apd=mean_over_pairs(distances.between),
            means=mean_over_pairs(distances.between_means),
            jsd=mean_over_pairs(sense_divergences(shares)),
            periods=periods,
        )

    def _units(self, word: int) -> Floats:
        units, usages = self.units_of(word), self.sample.usages[word]
        return units if self.shift is None else unit_rows(units - self.shift[usages.text_periods[usages.texts]])

    def _distances(self, word: int) -> Distances:
        usages = self.sample.usages[word]
        return Distances.of(usages.text_means(self._units(word)), usages.text_periods)

    def _test(self, word: int, texts: Floats, permutations: int) -> Significance:
        return permutation_test(texts, self.sample.usages[word].text_periods, permutations, self._rng(word), self.tick)

    def _sense_shares(self, word: int, units: Floats, periods: Ints) -> Doubles:
        """Cluster the `periods` together, and return the share of each sense in each. Every text counts the same."""
        usages = self.sample.usages[word]
        clustered = np.sort(self._rng(word).permutation(len(units))[:_CLUSTERED_ROWS])
        clustering = by_linkage(units[clustered], None)
        senses = clustering.cosines(units).argmax(axis=1)
        senses[clustered] = clustering.labels
        one_hot = np.eye(len(clustering.centres), dtype=np.float32)[senses]
        sums = np.zeros((len(self.period_names), len(clustering.centres)))
        add_rows(usages.text_means(one_hot), usages.text_periods, sums)
        return np.asarray(sums[periods] / sums[periods].sum(axis=1, keepdims=True))

    def _rng(self, word: int) -> np.random.Generator:
        """Return the word's own random numbers, which depend neither on the other words nor on the threads."""
        return np.random.default_rng(hash_text(self.spellings[word], self.seed))
