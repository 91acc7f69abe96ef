"""The measures of one space. docs/geometry.md defines them.

Isotropy is how evenly the vectors use their dimensions. Contextuality is how much a word's vector depends on its
context, after Ethayarajh (2019).
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layertap.analysis.anisotropy import rank_dimensions
from layertap.analysis.results import finite
from layertap.analysis.spaces import Space
from layertap.views.sampling import sample_groups, sample_rows
from layertap.views.vocabulary import Vocabulary
from layertap_kernels.arrays import Doubles, Floats, Ints
from layertap_kernels.cosines import UnitSums, add_rows, unit_rows
from layertap_kernels.moments import Covariance, Moments
from .results import LayerGeometry, WordCosine
from .wordsim import WordSimilarity, correlation

TABLE_VALUES = 1 << 21
"""The size of the table that holds each word's sum of vectors. The rarer words that do not fit get further passes."""
_R2_ROWS, _R2_PARTNERS = 4096, 16
"""r² is measured on a sample of this many rows, each of which is paired with this many others."""
_MEV_WORDS, _MEV_ROWS = 256, 64
"""The maximum explainable variance is measured on this many words, with up to this many occurrences each."""


class SpaceMeter:
    """Takes every measure of a space, in one pass over its rows. Every space gets the same words and samples."""

    def __init__(
        self, vocabulary: Vocabulary, word_similarity: WordSimilarity, frequent_words: int, top: int, seed: int
    ) -> None:
        """`frequent_words` is how many of the vocabulary's words, from the commonest, are measured one by one."""
        self._vocabulary = vocabulary
        self._word_similarity = word_similarity
        self._frequent_words = frequent_words
        self._top = top
        self._seed = seed
        self._r2_rows = sample_rows(vocabulary.view, _R2_ROWS, seed)
        mev_words = np.random.default_rng(seed).choice(frequent_words, min(frequent_words, _MEV_WORDS), replace=False)
        self._mev_rows, self._mev_words = sample_groups(vocabulary.occurrences(mev_words), _MEV_ROWS, seed)

    def measure(
        self, space: Space, covariance: Doubles | None, tick: Callable[[float], None]
    ) -> tuple[LayerGeometry, Doubles]:
        """Return the measures, and the covariance matrix. That is most of the work, so pass it in if it is known."""
        vocabulary = self._vocabulary
        read = space.reader().vectors
        words_per_pass = min(self._frequent_words, max(1, TABLE_VALUES // space.width))
        moments = Moments.empty(space.width)
        running_covariance = Covariance()
        intra = _IntraSimilarity(space.width)
        word_sums = UnitSums(words_per_pass, space.width)
        rated_sums = np.zeros((len(self._word_similarity.words), space.width))
        for rows, batch in space.view.walk(["record", vocabulary.column], space.block_rows):
            vectors = read(rows)
            units = unit_rows(vectors)
            words = vocabulary.numbers(batch)
            moments += Moments.of(vectors)
            if covariance is None:
                running_covariance.add(vectors)
            intra.add(vectors, units, np.asarray(batch["record"]))
            word_sums.add(units, np.where(words < words_per_pass, words, -1))
            add_rows(vectors, self._word_similarity.slots[words], rated_sums)
            tick(len(rows))
        if covariance is None:
            covariance = running_covariance.matrix()

        by_word = word_sums.within()
        del word_sums  # each further pass makes a table of the same size
        while len(by_word) < self._frequent_words:
            next_words = np.arange(len(by_word), min(len(by_word) + words_per_pass, self._frequent_words))
            by_word = np.append(by_word, self._self_similarities(space, read, next_words, tick))

        ranked = rank_dimensions(space, moments, self._top)
        r2 = _r2_without_rogues(read(self._r2_rows), moments.rogues(self._top), self._seed)
        self_similarity = by_word.mean() if self._frequent_words else np.nan
        intra_similarity = intra.finish()
        mev = self._mean_mev(read)
        mev_of_all_rows = _first_component_share(covariance + np.outer(moments.mean, moments.mean))
        measures = LayerGeometry(
            layer=space.layer,
            site=space.site,
            anisotropy=ranked.anisotropy,
            top_dims=ranked.top_dims,
            r2=tuple(map(finite, r2)),
            isoscore=finite(_isoscore(covariance)),
            self_similarity=finite(self_similarity),
            self_similarity_adjusted=finite(self_similarity - ranked.anisotropy),
            intra_similarity=finite(intra_similarity),
            intra_similarity_adjusted=finite(intra_similarity - ranked.anisotropy),
            mev=finite(mev),
            mev_adjusted=finite(mev - mev_of_all_rows),
            most_contextual=rank_words(vocabulary, by_word, self._top),
            least_contextual=rank_words(vocabulary, by_word, self._top, highest_first=True),
            wordsim={file: finite(rho) for file, rho in self._word_similarity.score(rated_sums).items()},
        )
        return measures, covariance

    def _self_similarities(
        self, space: Space, read: Callable[[Ints], Floats], words: Ints, tick: Callable[[float], None]
    ) -> Doubles:
        """Return each word's mean cosine between two of its occurrences, reading only the rows of these words."""
        sums = UnitSums(len(words), space.width)
        for rows, slots in self._vocabulary.occurrences(words):
            for start in range(0, len(rows), space.block_rows):
                block = slice(start, start + space.block_rows)
                sums.add(unit_rows(read(rows[block])), slots[block])
                tick(0)
        return sums.within()

    def _mean_mev(self, read: Callable[[Ints], Floats]) -> float:
        """Return the maximum explainable variance of a word's occurrences, averaged over the sampled words."""
        if not len(self._mev_rows):
            return np.nan
        by_word = np.argsort(self._mev_words, kind="stable")
        word_starts = 1 + np.flatnonzero(np.diff(self._mev_words[by_word]))
        shares = []
        for vectors in np.split(read(self._mev_rows[by_word]), word_starts):
            occurrences = vectors.astype(np.float64)
            shares.append(_first_component_share(occurrences @ occurrences.T))
        return float(np.mean(shares))


def rank_words(
    vocabulary: Vocabulary, cosines: Doubles, top: int, *, highest_first: bool = False
) -> tuple[WordCosine, ...]:
    """Return the `top` words with the lowest cosines, or the highest. `cosines` is indexed by the words' numbers."""
    order = np.argsort(-cosines if highest_first else cosines, kind="stable")[:top]
    return tuple(
        WordCosine(vocabulary.words[word], int(vocabulary.counts[word]), float(cosines[word])) for word in order
    )


class _IntraSimilarity:
    """Averages, over records, the mean cosine between a record's rows and their mean.

    For n rows x with unit vectors u, that is Σu · Σx / (n‖Σx‖), so only two sums are needed. A record may go on in the
    next block, so the last record of each block stays open.
    """

    def __init__(self, width: int) -> None:
        self._total = 0.0
        self._records = 0
        self._open_record = -1
        self._open_count = 0
        self._open_sums = np.zeros((2, width))

    def add(self, vectors: Floats, units: Floats, records: Ints) -> None:
        groups = np.cumsum(np.diff(records, prepend=self._open_record) != 0)  # group 0 is the open record
        counts = np.bincount(groups)
        counts[0] += self._open_count
        sums = np.zeros((2, len(counts), vectors.shape[1]))  # Σx and Σu of each group
        sums[:, 0] = self._open_sums
        add_rows(vectors, groups, sums[0])
        add_rows(units, groups, sums[1])
        self._add_records(sums[:, :-1], counts[:-1])
        self._open_record = int(records[-1])
        self._open_count = int(counts[-1])
        self._open_sums = sums[:, -1].copy()

    def finish(self) -> float:
        """Return the mean over the records that have two rows or more."""
        self._add_records(self._open_sums[:, None], np.array([self._open_count]))
        return self._total / self._records if self._records else np.nan

    def _add_records(self, sums: Doubles, counts: Ints) -> None:
        vector_sums, unit_sums = sums
        lengths = np.sqrt(np.vecdot(vector_sums, vector_sums))
        kept = (counts > 1) & (lengths > 0)
        self._total += float(np.sum(np.vecdot(vector_sums, unit_sums)[kept] / (counts * lengths)[kept]))
        self._records += int(kept.sum())


def _isoscore(covariance: Doubles) -> float:
    """Return (PR - 1) / (d - 1), where PR = (Σλ)² / Σλ² for the covariance's eigenvalues λ.

    No eigenvalue is computed: Σλ is the trace, and Σλ² is the sum of the squared entries.
    """
    squares = float(np.vdot(covariance, covariance))
    if not squares or len(covariance) < 2:
        return np.nan
    return float(np.trace(covariance) ** 2 / squares - 1) / (len(covariance) - 1)


def _first_component_share(gram: Doubles) -> float:
    """Return the first singular value's share of the squared singular values of a matrix X, given XᵀX or XXᵀ."""
    total = np.trace(gram)
    return float(np.linalg.eigvalsh(gram)[-1] / total) if total > 0 else np.nan


def _r2_without_rogues(sample: Floats, rogues: Ints, seed: int) -> list[float]:
    """Return r² between the cosines of random pairs of rows, with and without the rogue dimensions.

    The first result leaves out the first rogue, the second leaves out two, and so on. The rogues' products are added
    to those of the other dimensions. Subtracting them from the whole, of which they may be 99.9%, would leave mostly
    rounding error.
    """
    others = sample[np.random.default_rng(seed).permutation(len(sample))]
    rogue_values = others.T[rogues].astype(np.float64)  # (rogues, rows)
    others[:, rogues] = 0
    gaps = range(1, min(_R2_PARTNERS + 1, len(sample)))

    def by_pair(product: Callable[[Any, Any], Any], values: NDArray[Any]) -> Doubles:
        """Pair each row with the rows that come 1, 2, 3, ... places later in the shuffle, and multiply the two."""
        return np.concatenate([product(values[:-gap], values[gap:]) for gap in gaps], dtype=np.float64)

    dots = by_pair(np.vecdot, others)
    squares = np.vecdot(others, others).astype(np.float64)

    def cosines() -> Doubles:
        products = by_pair(np.multiply, np.sqrt(squares))
        return np.asarray(dots / np.where(products > 0, products, np.inf))

    without = []
    for values in rogue_values[::-1]:  # the rogues are put back one at a time, the weakest first
        without.append(cosines())
        dots += by_pair(np.multiply, values)
        squares += values**2
    with_all = cosines()
    return [correlation(with_all, one) ** 2 for one in reversed(without)]
