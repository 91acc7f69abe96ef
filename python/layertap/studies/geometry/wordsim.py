"""Score vectors against people's ratings of word pairs."""

from collections.abc import Sequence

import numpy as np

from layertap.views.vocabulary import Vocabulary
from layertap_engine.system.errors import log
from layertap_kernels.arrays import Doubles, Ints
from layertap_kernels.cosines import unit_rows
from .isotropy import correlation
from .ratings import Ratings
from .results import Coverage

_FEWEST_PAIRS = 3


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


def _ranks(values: Doubles) -> Doubles:
    from scipy.stats import rankdata  # it takes half a second, and most runs have no ratings

    return np.asarray(rankdata(values), np.float64)
