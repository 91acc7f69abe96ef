"""Whole sentences with their trees, and how well some distances recover them (Hewitt and Manning 2019)."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, Self, cast

import numpy as np
from scipy.stats import rankdata

from layertap.analysis.folds import Split
from layertap.features.examples import Examples, find_heads
from layertap.views.selection import matches
from layertap.views.view import View
from layertap_engine.config.names import find_name
from layertap_engine.system.errors import InputError, log
from layertap_kernels.arrays import Bools, Doubles, Floats, Ints
from layertap_kernels.ragged import offsets_of
from layertap_kernels.trees import spanning_tree, tree_distances

SPEARMAN_LENGTHS = range(5, 51)


def whole_sentences(view: View) -> Examples:
    """The words of the sentences that have all their rows, each with tokens, and whose heads form a tree."""
    whole = view.whole
    heads, roots = find_heads(whole)
    chosen = np.ones(len(whole), bool) if view.mask is None else view.mask
    rows, records = np.flatnonzero(chosen & ~whole.special), whole.places[0]
    lengths: dict[int, int] = {}
    for block in whole.contents.records():
        lengths |= dict(zip(block["record"].to_pylist(), block["words"].value_lengths().to_pylist(), strict=True))
    kept, sentences = [], np.split(rows, np.flatnonzero(np.diff(records[rows])) + 1) if len(rows) else []
    for words in sentences:
        complete = len(words) == lengths[records[words[0]]] and whole.valid[words].all()
        if complete and ((heads[words] >= 0) | roots[words]).all() and tree_distances(_local(heads, words)) is not None:
            kept.append(words)
    if not kept:
        raise InputError(f"{view.name} has no whole sentence with a tree. Use a treebank, and no filter on its words.")
    if len(kept) < len(sentences):
        log.warning("%s: leaving out %d sentences that lack a word or a tree.", view.name, len(sentences) - len(kept))
    rows = np.concatenate([words for words in kept if len(words) > 1] or [rows[:0]])
    return Examples(rows[:, None], records[rows], None)


def _local(heads: Ints, rows: Ints) -> Ints:
    return np.where(heads[rows] < 0, -1, heads[rows] - rows[0])


class Recovery(NamedTuple):
    """How well each tested sentence's tree was recovered."""

    recovered: Ints
    arcs: Ints
    lengths: Ints
    correlations: Doubles
    """Spearman's rho, averaged over its words."""

    @classmethod
    def joined(cls, parts: Iterable[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    @property
    def uuas(self) -> float:
        return float(self.recovered.sum() / max(1, self.arcs.sum()))

    @property
    def spearman(self) -> float | None:
        """Averaged over the sentences of each length, and then over the lengths."""
        lengths = np.intersect1d(self.lengths, SPEARMAN_LENGTHS)
        by_length = [self.correlations[self.lengths == length].mean() for length in lengths]
        return float(np.mean(by_length)) if by_length else None


@dataclass(frozen=True, eq=False)
class Trees:
    """One split's sentences. Words are numbered as its examples are."""

    offsets: Ints
    heads: Ints
    """From 0 in the sentence, and -1 for its root."""
    scored: Bools
    """False for punctuation."""

    @classmethod
    def of(cls, split: Split) -> Self:
        whole, rows = split.view.whole, split.examples.rows[:, 0]
        offsets, heads = offsets_of(np.unique(split.examples.records, return_counts=True)[1]), find_heads(whole)[0]
        local = np.concatenate([_local(heads, rows[start:stop]) for start, stop in pairwise(offsets)])
        scored = np.ones(len(rows), bool)
        for column, label in (("upos", "PUNCT"), ("deprel", "punct")):
            if name := find_name(column, whole.row_columns):
                scored &= ~matches(whole.table([name])[name].cast("string"), name, label)[rows]
        return cls(offsets, local, scored)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def words(self, sentence: int) -> slice:
        return slice(self.offsets[sentence], self.offsets[sentence + 1])

    def distances(self, sentence: int) -> Floats:
        return cast(Floats, tree_distances(self.heads[self.words(sentence)]))

    def score(self, predicted: Iterable[Floats]) -> Recovery:
        """Given the distances within each sentence."""
        (recovered, arcs), correlations = np.zeros((2, len(self)), np.int64), np.zeros(len(self))
        for sentence, distances in enumerate(predicted):
            heads, scored = self.heads[self.words(sentence)], self.scored[self.words(sentence)]
            arcs[sentence] = np.count_nonzero(scored & (heads >= 0) & scored[heads])
            if len(words := np.flatnonzero(scored)) > 1:
                ones, others = words[1:], words[spanning_tree(distances[np.ix_(words, words)])[1:]]
                recovered[sentence] = np.count_nonzero((heads[ones] == others) | (heads[others] == ones))
            if len(heads) in SPEARMAN_LENGTHS:
                by_word = (_unit_ranks(distances) * _unit_ranks(self.distances(sentence))).sum(axis=1)
                correlations[sentence] = by_word.mean()
        return Recovery(recovered, arcs, np.diff(self.offsets), correlations)

    def chain(self) -> Iterable[Floats]:
        """The distances of a tree that joins each word to the next."""
        places = (np.arange(length, dtype=np.float32) for length in np.diff(self.offsets))
        return (np.abs(place[:, None] - place) for place in places)


def _unit_ranks(values: Floats) -> Doubles:
    """Each row's ranks, centred and of length 1. Ties share their mean rank."""
    ranks = rankdata(values, axis=1).astype(np.float64) - (len(values) + 1) / 2
    return np.asarray(ranks / np.maximum(np.linalg.norm(ranks, axis=1, keepdims=True), 1e-9))
