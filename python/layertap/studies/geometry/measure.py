"""Take every measure of one space, in one pass over its rows."""

from collections.abc import Callable

import numpy as np

from layertap.analysis.anisotropy import rank_dimensions
from layertap.analysis.results import finite
from layertap.analysis.spaces import Space
from layertap.views.sampling import sample_rows
from layertap.views.vocabulary import Vocabulary
from layertap_kernels.arrays import Doubles, Floats, Ints
from layertap_kernels.cosines import UnitSums, add_rows, unit_rows
from layertap_kernels.covariance import Covariance
from layertap_kernels.moments import Moments
from .contextuality import IntraSimilarity, lowest_words, mean_mev, sample_for_mev
from .isotropy import SAMPLE_ROWS, isoscore, r2_without, top_share
from .results import LayerGeometry
from .wordsim import WordSimilarity

TABLE_VALUES = 1 << 21
"""Words are summed in a table of this size. Those that do not fit, the rarest, get further passes over their rows."""


class SpaceMeter:
    """The words and samples are the same for every layer and transform."""

    def __init__(self, vocabulary: Vocabulary, wordsim: WordSimilarity, words: int, top: int, seed: int) -> None:
        """The first `words` of the vocabulary get a self-similarity."""
        self._vocabulary, self._wordsim, self._words, self._top, self._seed = vocabulary, wordsim, words, top, seed
        self._sample = sample_rows(vocabulary.view, SAMPLE_ROWS, seed)
        self._mev_sample = sample_for_mev(vocabulary, words, seed)

    def measure(
        self, space: Space, known: Doubles | None, tick: Callable[[float], None]
    ) -> tuple[LayerGeometry, Doubles]:
        """Also returns the covariance. That is most of the work, so give it if it is `known`."""
        vocabulary, read = self._vocabulary, space.reader().vectors
        room = min(self._words, max(1, TABLE_VALUES // space.width))
        moments, covariance, intra = Moments.empty(space.width), Covariance(), IntraSimilarity(space.width)
        common, rated = UnitSums(room, space.width), np.zeros((len(self._wordsim.words), space.width))
        for rows, batch in space.view.walk(["record", vocabulary.column], space.block_rows):
            units, words = unit_rows(values := read(rows)), vocabulary.numbers(batch)
            moments += Moments.of(values)
            if known is None:
                covariance.add(values)
            intra.add(values, units, np.asarray(batch["record"]))
            common.add(units, np.where(words < room, words, -1))
            add_rows(values, self._wordsim.slots[words], rated)
            tick(len(rows))
        by_word = common.within()
        del common
        while len(by_word) < self._words:
            by_word = np.append(by_word, self._rarer(space, read, range(len(by_word), self._words)[:room], tick))

        matrix, ranked = covariance.matrix() if known is None else known, rank_dimensions(space, moments, self._top)
        self_similarity, intra_similarity = by_word.mean() if self._words else np.nan, intra.finish()
        mev = mean_mev(read, *self._mev_sample)
        return LayerGeometry(
            layer=space.layer,
            site=space.site,
            anisotropy=ranked.anisotropy,
            top_dims=ranked.top_dims,
            r2=tuple(map(finite, r2_without(read(self._sample), moments.rogues(self._top), self._seed))),
            isoscore=finite(isoscore(matrix)),
            self_similarity=finite(self_similarity),
            self_similarity_adjusted=finite(self_similarity - ranked.anisotropy),
            intra_similarity=finite(intra_similarity),
            intra_similarity_adjusted=finite(intra_similarity - ranked.anisotropy),
            mev=finite(mev),
            mev_adjusted=finite(mev - top_share(matrix + np.outer(moments.mean, moments.mean))),
            most_contextual=lowest_words(vocabulary, by_word, self._top),
            least_contextual=lowest_words(vocabulary, by_word, self._top, highest=True),
            wordsim={file: finite(rho) for file, rho in self._wordsim.score(rated).items()},
        ), matrix

    def _rarer(
        self, space: Space, read: Callable[[Ints], Floats], words: range, tick: Callable[[float], None]
    ) -> Doubles:
        sums = UnitSums(len(words), space.width)
        for rows, slots in self._vocabulary.occurrences(np.array(words)):
            for start in range(0, len(rows), space.block_rows):
                block = slice(start, start + space.block_rows)
                sums.add(unit_rows(read(rows[block])), slots[block])
                tick(0)
        return sums.within()
