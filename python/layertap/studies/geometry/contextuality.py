"""How much a word's vector owes to its context, after Ethayarajh (2019)."""

from collections.abc import Callable

import numpy as np

from layertap.views.sampling import sample_groups
from layertap.views.vocabulary import Vocabulary
from layertap_kernels.arrays import Doubles, Floats, Ints
from layertap_kernels.cosines import add_rows
from .isotropy import top_share
from .results import WordCosine

MEV_WORDS, MEV_ROWS = 256, 64


class IntraSimilarity:
    """The mean cosine between a record's rows and their mean is Σu · Σx / (n‖Σx‖). Records may span blocks."""

    def __init__(self, width: int) -> None:
        self._total, self._records = 0.0, 0
        self._last, self._count, self._sums = -1, 0, np.zeros((2, width))

    def add(self, values: Floats, units: Floats, records: Ints) -> None:
        groups = np.cumsum(np.diff(records, prepend=self._last) != 0)  # group 0 is the record left open
        sums, counts = np.zeros((2, groups[-1] + 1, values.shape[1])), np.bincount(groups)
        sums[:, 0], counts[0] = self._sums, counts[0] + self._count
        add_rows(values, groups, sums[0])
        add_rows(units, groups, sums[1])
        self._close(sums[:, :-1], counts[:-1])
        self._last, self._count, self._sums = int(records[-1]), int(counts[-1]), sums[:, -1].copy()

    def finish(self) -> float:
        """Over the records that have two rows or more."""
        self._close(self._sums[:, None], np.array([self._count]))
        return self._total / self._records if self._records else np.nan

    def _close(self, sums: Doubles, counts: Ints) -> None:
        lengths = np.sqrt(np.vecdot(sums[0], sums[0]))
        kept = (counts > 1) & (lengths > 0)
        self._total += float(np.sum(np.vecdot(sums[0], sums[1])[kept] / (counts * lengths)[kept]))
        self._records += int(kept.sum())


def sample_for_mev(vocabulary: Vocabulary, words: int, seed: int) -> tuple[Ints, Ints]:
    """Some rows of some of the first `words` words, and which word each is."""
    chosen = np.random.default_rng(seed).choice(words, min(words, MEV_WORDS), replace=False)
    return sample_groups(vocabulary.occurrences(chosen), MEV_ROWS, seed)


def mean_mev(read: Callable[[Ints], Floats], rows: Ints, words: Ints) -> float:
    if not len(rows):
        return np.nan
    values = read(rows)
    each = (values[words == word].astype(np.float64) for word in np.unique(words))
    return float(np.mean([top_share(matrix @ matrix.T) for matrix in each]))


def lowest_words(
    vocabulary: Vocabulary, cosines: Doubles, top: int, *, highest: bool = False
) -> tuple[WordCosine, ...]:
    """`cosines` are those of the vocabulary's first words."""
    order = np.argsort(-cosines if highest else cosines, kind="stable")[:top]
    return tuple(WordCosine(vocabulary.words[at], int(vocabulary.counts[at]), float(cosines[at])) for at in order)
