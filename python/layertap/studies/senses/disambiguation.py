"""Word sense disambiguation by the nearest centroid, after Coenen et al. (2019)."""

from collections.abc import Callable
from functools import partial

import numpy as np

from layertap.analysis.groups import Groups
from layertap.analysis.spaces import Space
from layertap.features.gather import blocks
from layertap.views.compatibility import record_texts, warn_of_overlap
from layertap.views.view import View
from layertap.views.vocabulary import Vocabulary
from layertap_engine.system.errors import log
from layertap_kernels.arrays import Floats, Ints
from layertap_kernels.cosines import add_rows, unit_rows

_UNSEEN = -1
"""Stands for the gold centroid of a test occurrence whose word or sense does not occur in training."""
_NO_CHOICE = -2
"""Stands for the prediction where a word has no centroid. It differs from `_UNSEEN`, so it is never correct."""


class Disambiguation:
    """Each sense of each training word has a centroid, and a test occurrence chooses among those of its own word.

    Centroids are numbered by word and then by sense, so those of one word are consecutive.
    """

    def __init__(self, train: Vocabulary, test: Vocabulary, target: str) -> None:
        self._test_view = test.view
        self._train_rows, train_words, train_senses = _labelled_occurrences(train, target)
        self._test_rows, test_words, test_senses = _labelled_occurrences(test, target)
        self.trained = len(self._train_rows)
        self.tested = len(self._test_rows)

        # A centroid's key is one number that holds its word and its sense.
        sense_count = len(train_senses.names)
        keys, self._train_centroids, centroid_sizes = np.unique(
            train_words * sense_count + train_senses.numbers, return_inverse=True, return_counts=True
        )
        self._centroid_count = len(keys)
        centroid_words = keys // sense_count

        # Number the test occurrences' words and senses as training does. Those that it lacks get -1.
        words = np.array([train.number(word) for word in test.words])[test_words]
        sense_numbers = {name: number for number, name in enumerate(train_senses.names)}
        senses = np.array([sense_numbers.get(name, -1) for name in test_senses.names])[test_senses.numbers]

        self._first_candidates = np.searchsorted(centroid_words, words)
        self._candidate_counts = np.searchsorted(centroid_words, words, "right") - self._first_candidates
        gold_keys = words * sense_count + senses
        gold = np.minimum(np.searchsorted(keys, gold_keys), len(keys) - 1)
        self._gold = np.where((senses >= 0) & (keys[gold] == gold_keys), gold, _UNSEEN)

        self.unseen = int(np.count_nonzero(self._gold == _UNSEEN))
        self.majority = self._count_correct(slice(None), lambda _, centroids: centroid_sizes[centroids]) / self.tested
        """The accuracy of always choosing a word's commonest training sense."""
        _warn_of_shared_records(train.view, self._train_rows, test.view, self._test_rows)
        if self.unseen:
            log.warning(
                "%d test occurrences have a word or a sense that training lacks, and count as wrong.", self.unseen
            )

    def accuracy(self, space: Space, tick: Callable[[float], None]) -> float:
        """Compute the centroids in one space, and return the share of test occurrences that choose their own."""
        sums = np.zeros((self._centroid_count, space.width))
        read = space.reader().vectors
        for block in blocks(self.trained, space.width):
            add_rows(read(self._train_rows[block]), self._train_centroids[block], sums)
            tick(0)
        directions = unit_rows(sums.astype(np.float32))

        def similarity(vectors: Floats, rows: Ints, centroids: Ints) -> Floats:
            return np.asarray(np.vecdot(vectors[rows], directions[centroids]))

        correct = 0
        read = space.on(self._test_view).reader().vectors
        for block in blocks(self.tested, space.width):
            correct += self._count_correct(block, partial(similarity, read(self._test_rows[block])))
            tick(0)
        return correct / self.tested

    def _count_correct(self, block: slice, score: Callable[[Ints, Ints], Floats | Ints]) -> int:
        """Count the test occurrences in a block whose gold centroid scores highest among their candidates.

        `score` is given some positions in the block, and a centroid for each.
        """
        first_candidates, candidate_counts = self._first_candidates[block], self._candidate_counts[block]
        best_scores = np.full(len(first_candidates), -np.inf)
        predicted = np.full(len(first_candidates), _NO_CHOICE)
        for candidate in range(candidate_counts.max()):
            rows = np.flatnonzero(candidate < candidate_counts)
            centroids = first_candidates[rows] + candidate
            scores = score(rows, centroids)
            is_better = scores > best_scores[rows]
            best_scores[rows[is_better]] = scores[is_better]
            predicted[rows[is_better]] = centroids[is_better]
        return int(np.count_nonzero(predicted == self._gold[block]))


def _labelled_occurrences(vocabulary: Vocabulary, target: str) -> tuple[Ints, Ints, Groups]:
    """Return the rows that have a gold sense, their words' numbers, and their senses."""
    rows, words = vocabulary.all_occurrences()
    senses = Groups.of(vocabulary.view, rows, target, "target")
    has_sense = senses.numbers >= 0
    return rows[has_sense], words[has_sense], Groups(senses.names, senses.numbers[has_sense])


def _warn_of_shared_records(train: View, train_rows: Ints, test: View, test_rows: Ints) -> None:
    train_texts = record_texts(train, np.unique(train.whole.places[0][train_rows]))
    test_texts = record_texts(test, np.unique(test.whole.places[0][test_rows]))
    warn_of_overlap(test_texts, train_texts, "train")
