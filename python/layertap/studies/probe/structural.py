"""The structural probe (Hewitt and Manning 2019). Importing this module needs torch.

The probe is a linear projection, under which the squared distance between two words should be their distance in the
dependency tree. It is scored by how well the predicted distances recover the tree.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, Self, cast

import numpy as np
import torch
from scipy.stats import rankdata

from layertap.analysis.probing.descent import averaging_weight, descend
from layertap.analysis.probing.inputs import Featurizer, VectorInputs
from layertap.analysis.probing.scores import ZERO_TO_ONE, bootstrap_interval
from layertap.analysis.results import Sizes
from layertap.analysis.spaces import Space
from layertap.analysis.splits import DataSplit, plan_splits
from layertap.analysis.workers import Tick, workers
from layertap.features.examples import Examples, find_heads
from layertap.features.sampler import shuffled_windows
from layertap.flags.studies import RANK, ProbeFlags
from layertap.views.selection import matches
from layertap.views.view import View
from layertap_engine.config.choices import find_name
from layertap_engine.system.errors import InputError, log
from layertap_kernels.arrays import Bools, Doubles, Floats, Ints
from layertap_kernels.ragged import offsets_of, ranges
from layertap_kernels.trees import spanning_tree, tree_distances
from .results import LayerStructure, StructuralProbe

_SENTENCES_PER_BATCH = 20
_SPEARMAN_LENGTHS = range(5, 51)
"""Spearman's correlation is measured only on sentences with these numbers of words."""


def probe_trees(views: dict[str, View], flags: ProbeFlags) -> StructuralProbe:
    """Train and test a structural probe on each layer."""
    rank, seed = flags.rank or RANK, flags.seed
    featurizer = Featurizer(flags)
    spaces = featurizer.spaces(list(views.values()))
    words = {name: _words_of_whole_trees(view) for name, view in views.items()}
    plan = plan_splits(views, words, seed, flags.folds, flags.group_by)
    # One sentence has many pairs of words, so even a small dev split serves, and a fold needs only its first round.
    folds = [fold[0] for fold in plan.folds]
    trees = [[Trees.of(split) for split in splits] for splits in folds]

    def train_fold(space: Space, fold: int) -> tuple[TreeScores, float]:
        vectors = featurizer.vectors(space.site, space.layers, folds[fold])
        train, dev, test = map(_TreeInputs, vectors, trees[fold])
        return _train_and_test(train, dev, test, rank, seed, flags.device, pool.ticker(f"layer {space.name}"))

    def probe_layer(space: Space) -> LayerStructure:
        by_fold = pool.run([partial(train_fold, space, fold) for fold in range(len(folds))])
        scores = TreeScores.concatenated(scores for scores, _ in by_fold)
        dev_loss = float(np.mean([loss for _, loss in by_fold]))
        sentences = np.arange(len(scores.arcs))
        interval = bootstrap_interval(scores.recovered, sentences, seed, ZERO_TO_ONE, weights=scores.arcs)
        return LayerStructure(space.layer, scores.uuas, interval, scores.spearman, dev_loss, space.site)

    train_size, dev_size = np.mean([(len(train), len(dev)) for train, dev, _ in trees], axis=0)
    heading = f"Training structural probes on {round(train_size):,} sentences ({flags.device})"
    with workers(heading, len(spaces) * len(folds), flags, torch=True) as pool:
        layers = pool.run([partial(probe_layer, space) for space in spaces])
    chain = TreeScores.concatenated(test.score(test.chain_distances()) for _, _, test in trees)
    sizes = Sizes(round(train_size), round(dev_size), len(chain.arcs))
    return StructuralProbe(views["train"].model.name, rank, seed, sizes, chain.uuas, tuple(layers), len(folds))


def _words_of_whole_trees(view: View) -> Examples:
    """Return the words of the usable sentences: every word has a row with tokens, and their heads form a tree."""
    whole = view.whole
    heads, is_root = find_heads(whole)
    record_of_row = whole.places[0]
    word_counts: dict[int, int] = {}
    for block in whole.contents.records():
        word_counts |= dict(zip(block["record"].to_pylist(), block["words"].value_lengths().to_pylist(), strict=True))

    def is_usable(sentence: Ints) -> bool:
        return bool(
            len(sentence) == word_counts[record_of_row[sentence[0]]]
            and whole.valid[sentence].all()
            and ((heads[sentence] >= 0) | is_root[sentence]).all()
            and tree_distances(_heads_within(sentence, heads)) is not None
        )

    is_chosen = np.ones(len(whole), bool) if view.mask is None else view.mask
    rows = np.flatnonzero(is_chosen & ~whole.special)
    sentences = np.split(rows, np.flatnonzero(np.diff(record_of_row[rows])) + 1) if len(rows) else []
    kept = [sentence for sentence in sentences if is_usable(sentence)]
    if not kept:
        raise InputError(f"{view.name} has no whole sentence with a tree. Use a treebank, and no filter on its words.")
    if len(kept) < len(sentences):
        log.warning("%s: leaving out %d sentences that lack a word or a tree.", view.name, len(sentences) - len(kept))
    with_arcs = [sentence for sentence in kept if len(sentence) > 1]
    rows = np.concatenate(with_arcs) if with_arcs else rows[:0]
    return Examples(rows[:, None], record_of_row[rows], None)


def _heads_within(sentence: Ints, heads: Ints) -> Ints:
    """Given a sentence's rows, return their heads as indices within the sentence, with -1 for the root."""
    return np.where(heads[sentence] < 0, -1, heads[sentence] - sentence[0])


class TreeScores(NamedTuple):
    """How well each test sentence's tree was recovered. Every field has one value per sentence."""

    recovered: Ints
    """The number of true arcs that are in the minimum spanning tree of the predicted distances."""
    arcs: Ints
    lengths: Ints
    correlations: Doubles
    """Spearman's correlation between a word's true and predicted distances, averaged over the words."""

    @classmethod
    def concatenated(cls, folds: Iterable[Self]) -> Self:
        return cls(*(np.concatenate(field) for field in zip(*folds, strict=True)))

    @property
    def uuas(self) -> float:
        """The undirected unlabelled attachment score."""
        return float(self.recovered.sum() / max(1, self.arcs.sum()))

    @property
    def spearman(self) -> float | None:
        """The correlation, averaged over the sentences of each length and then over the lengths."""
        lengths = np.intersect1d(self.lengths, _SPEARMAN_LENGTHS)
        by_length = [self.correlations[self.lengths == length].mean() for length in lengths]
        return float(np.mean(by_length)) if by_length else None


@dataclass(frozen=True, eq=False)
class Trees:
    """The true trees of one split's sentences. Their words are the split's examples, in order."""

    offsets: Ints
    """Sentence s has the words from offsets[s] to offsets[s + 1]."""
    heads: Ints
    """Each word's head, as an index within its sentence, or -1 for the root."""
    is_scored: Bools
    """Whether each word counts for UUAS. Punctuation does not."""

    @classmethod
    def of(cls, split: DataSplit) -> Self:
        whole = split.view.whole
        rows = split.examples.rows[:, 0]
        offsets = offsets_of(np.unique(split.examples.records, return_counts=True)[1])
        head_rows, _ = find_heads(whole)
        heads = np.concatenate([_heads_within(rows[start:stop], head_rows) for start, stop in pairwise(offsets)])
        is_scored = np.ones(len(rows), bool)
        for column, label in (("upos", "PUNCT"), ("deprel", "punct")):
            if name := find_name(column, whole.row_columns):
                is_scored &= ~matches(whole.table([name])[name].cast("string"), name, label)[rows]
        return cls(offsets, heads, is_scored)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def lengths(self, sentences: Ints) -> Ints:
        return np.asarray(self.offsets[sentences + 1] - self.offsets[sentences])

    def distances(self, sentence: int) -> Floats:
        """Return the number of arcs between every two words of a sentence."""
        return cast(Floats, tree_distances(self.heads[self._words(sentence)]))

    def chain_distances(self) -> Iterator[Floats]:
        """Yield each sentence's distances under the baseline tree, which joins each word to the next."""
        for length in np.diff(self.offsets):
            positions = np.arange(length, dtype=np.float32)
            yield np.abs(positions[:, None] - positions)

    def score(self, predicted: Iterable[Floats]) -> TreeScores:
        """Compare the trees with a matrix of predicted distances for each sentence."""
        recovered = np.zeros(len(self), np.int64)
        arcs = np.zeros(len(self), np.int64)
        correlations = np.zeros(len(self))
        for sentence, distances in enumerate(predicted):
            heads = self.heads[self._words(sentence)]
            is_scored = self.is_scored[self._words(sentence)]
            arcs[sentence] = np.count_nonzero(is_scored & (heads >= 0) & is_scored[heads])
            words = np.flatnonzero(is_scored)
            if len(words) > 1:
                children = words[1:]
                parents = words[spanning_tree(distances[np.ix_(words, words)])[1:]]
                recovered[sentence] = np.count_nonzero((heads[children] == parents) | (heads[parents] == children))
            if len(heads) in _SPEARMAN_LENGTHS:
                by_word = (_unit_ranks(distances) * _unit_ranks(self.distances(sentence))).sum(axis=1)
                correlations[sentence] = by_word.mean()
        return TreeScores(recovered, arcs, np.diff(self.offsets), correlations)

    def _words(self, sentence: int) -> slice:
        return slice(self.offsets[sentence], self.offsets[sentence + 1])


def _unit_ranks(values: Floats) -> Doubles:
    """Return each row's ranks, centred and scaled to length 1, so that a dot product is Spearman's correlation.

    Ties share their mean rank.
    """
    ranks = rankdata(values, axis=1).astype(np.float64) - (len(values) + 1) / 2
    return np.asarray(ranks / np.maximum(np.linalg.norm(ranks, axis=1, keepdims=True), 1e-9))


class _SentenceBatch(NamedTuple):
    sentences: Ints
    lengths: list[int]
    vectors: Floats
    """The vectors of all the sentences' words, end to end."""


@dataclass(frozen=True, eq=False)
class _TreeInputs:
    """One split's vectors and trees, which are read in batches of sentences."""

    vectors: VectorInputs
    trees: Trees

    @property
    def batch_count(self) -> int:
        return math.ceil(len(self.trees) / _SENTENCES_PER_BATCH)

    def batches_in_order(self) -> Iterator[_SentenceBatch]:
        for first in range(0, len(self.trees), _SENTENCES_PER_BATCH):
            yield from self._read(np.arange(first, min(first + _SENTENCES_PER_BATCH, len(self.trees))))

    def shuffled_batches(self, rng: np.random.Generator) -> Iterator[_SentenceBatch]:
        """Yield batches without end, in a new order in each epoch."""
        values_per_sentence = self.vectors.width * len(self.vectors) // len(self.trees)
        while True:
            for window in shuffled_windows(len(self.trees), values_per_sentence, _SENTENCES_PER_BATCH, rng):
                yield from self._read(window)

    def _read(self, sentences: Ints) -> Iterator[_SentenceBatch]:
        """Read these sentences all at once, and yield them in batches."""
        lengths = self.trees.lengths(sentences)
        vectors = self.vectors.read(ranges(self.trees.offsets[sentences], lengths))
        offsets = offsets_of(lengths)
        for first in range(0, len(sentences), _SENTENCES_PER_BATCH):
            stop = min(first + _SENTENCES_PER_BATCH, len(sentences))
            yield _SentenceBatch(
                sentences[first:stop], lengths[first:stop].tolist(), vectors[offsets[first] : offsets[stop]]
            )


def _train_and_test(
    train: _TreeInputs, dev: _TreeInputs, test: _TreeInputs, rank: int, seed: int, device: str, tick: Tick
) -> tuple[TreeScores, float]:
    """Train one projection, and return its test scores and its dev loss."""
    width = train.vectors.width
    rng = np.random.default_rng(seed)
    initial = rng.standard_normal((width, rank), np.float32) / math.sqrt(width * rank)
    projection = torch.tensor(initial, device=device, requires_grad=True)
    average = torch.tensor(initial, device=device)
    optimiser = torch.optim.Adam([projection], fused=True)

    def steps() -> Iterator[None]:
        for taken, batch in enumerate(train.shuffled_batches(rng)):
            with torch.enable_grad():
                _losses(projection, train.trees, batch).mean().backward()
            # Rotating the projection costs nothing, so large steps would make it wander and blur the average.
            optimiser.param_groups[0]["lr"] = 0.04 / math.sqrt(width * rank * (1 + taken / 500))
            optimiser.step()
            optimiser.zero_grad()
            average.lerp_(projection.detach(), averaging_weight(taken + 1))
            tick(0)
            yield

    def dev_loss(weights: Any) -> float:
        return float(torch.cat([_losses(weights, dev.trees, batch) for batch in dev.batches_in_order()]).mean())

    def test_distances(weights: Any) -> Iterator[Floats]:
        for batch in test.batches_in_order():
            padded = _squared_distances(weights, batch).cpu().numpy()
            for matrix, length in zip(padded, batch.lengths, strict=True):
                yield matrix[:length, :length]

    trained = descend(steps(), average.clone, dev_loss, steps_per_epoch=train.batch_count, dev_batches=dev.batch_count)
    tick(1)
    return test.trees.score(test_distances(trained.model)), trained.dev_loss


def _squared_distances(projection: Any, batch: _SentenceBatch) -> Any:
    """Return the squared distances between the projected words, padded to (sentences, longest, longest)."""
    points = (torch.from_numpy(batch.vectors).to(projection.device) @ projection).split(batch.lengths)
    padded = torch.nn.utils.rnn.pad_sequence(points, batch_first=True)
    products = padded @ padded.mT
    squares = products.diagonal(dim1=1, dim2=2)
    return squares[:, :, None] + squares[:, None, :] - 2 * products


def _losses(projection: Any, trees: Trees, batch: _SentenceBatch) -> Any:
    """Return each sentence's mean absolute error, over all pairs of its words."""
    predicted = _squared_distances(projection, batch)
    true = np.zeros(predicted.shape, np.float32)
    weights = np.zeros(predicted.shape, np.float32)  # the padding keeps a weight of zero
    for row, (sentence, length) in enumerate(zip(batch.sentences, batch.lengths, strict=True)):
        true[row, :length, :length] = trees.distances(sentence)
        weights[row, :length, :length] = length**-2
    errors = (predicted - torch.from_numpy(true).to(predicted.device)).abs()
    return (errors * torch.from_numpy(weights).to(predicted.device)).sum(dim=(1, 2))
