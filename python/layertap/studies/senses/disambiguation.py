"""Nearest-centroid disambiguation, after Coenen et al. (2019)."""

from collections.abc import Callable

import numpy as np

from layertap.analysis.groups import Groups
from layertap.analysis.spaces import Space
from layertap.features.gather import blocks
from layertap.views.compatibility import record_texts, warn_of_overlap
from layertap.views.vocabulary import Vocabulary
from layertap_engine.system.errors import log
from layertap_kernels.arrays import Ints
from layertap_kernels.cosines import add_rows, unit_rows


class Disambiguation:
    """There is a centroid for each sense of each word. An occurrence chooses among those of its own word."""

    def __init__(self, train: Vocabulary, test: Vocabulary, target: str) -> None:
        self._view = test.view
        self._train_rows, words, labels = _labelled(train, target)
        known = {name: number for number, name in enumerate(labels.names)}
        keys, self._centroids, sizes = np.unique(
            words * len(known) + labels.numbers, return_inverse=True, return_counts=True
        )
        self._count, owners = len(keys), keys // len(known)

        self._test_rows, words, labels = _labelled(test, target)
        words = np.array(list(map(train.number, test.words)))[words]
        senses = np.array([known.get(name, -1) for name in labels.names])[labels.numbers]
        self._first = np.searchsorted(owners, words)
        self._choices = np.searchsorted(owners, words, "right") - self._first
        truth = np.minimum(np.searchsorted(keys, wanted := words * len(known) + senses), len(keys) - 1)
        self._truth = np.where((senses >= 0) & (keys[truth] == wanted), truth, -1)

        self.trained, self.tested = len(self._train_rows), len(self._test_rows)
        self.unseen = int(np.count_nonzero(self._truth < 0))
        self.majority = self._correct(slice(None), lambda _, centroids: sizes[centroids]) / self.tested
        known_texts, texts = (
            record_texts(split.view, np.unique(split.view.whole.places[0][rows]))
            for split, rows in ((train, self._train_rows), (test, self._test_rows))
        )
        warn_of_overlap(texts, known_texts, "train")
        if self.unseen:
            log.warning(
                "%d test occurrences have a word or a sense that training lacks, and count as wrong.", self.unseen
            )

    def accuracy(self, space: Space, tick: Callable[[float], None]) -> float:
        sums, read = np.zeros((self._count, space.width)), space.reader().vectors
        for block in blocks(self.trained, space.width):
            add_rows(read(self._train_rows[block]), self._centroids[block], sums)
            tick(0)
        centres, read, correct = unit_rows(sums.astype(np.float32)), space.on(self._view).reader().vectors, 0
        for block in blocks(self.tested, space.width):
            values = read(self._test_rows[block])
            correct += self._correct(block, lambda rows, picks, values=values: np.vecdot(values[rows], centres[picks]))
            tick(0)
        return correct / self.tested

    def _correct(self, block: slice, score: Callable[..., np.typing.ArrayLike]) -> int:
        """How many of these test occurrences score highest with their own centroid, by `score(rows, centroids)`."""
        first, choices, truth = self._first[block], self._choices[block], self._truth[block]
        best, chosen = np.full(len(first), -np.inf), np.full(len(first), -2)
        for choice in range(choices.max()):
            rows = np.flatnonzero(choice < choices)
            scores = np.asarray(score(rows, first[rows] + choice))
            better = scores > best[rows]
            best[rows[better]], chosen[rows[better]] = scores[better], first[rows[better]] + choice
        return int(np.count_nonzero(chosen == truth))


def _labelled(vocabulary: Vocabulary, target: str) -> tuple[Ints, Ints, Groups]:
    """The rows that have a sense, their words, and their senses."""
    rows, words = vocabulary.all_occurrences()
    labels = Groups.of(vocabulary.view, rows, target, "target")
    kept = labels.numbers >= 0
    return rows[kept], words[kept], Groups(labels.names, labels.numbers[kept])
