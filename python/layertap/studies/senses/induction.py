"""Sense induction: cluster one word's occurrences in one space, and describe the clusters.

The description has example sentences, a map, the agreement with gold senses, and the change between groups.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations, pairwise

import numpy as np
from scipy.linalg import orthogonal_procrustes
from scipy.sparse.linalg import svds

from layertap.analysis.clusters import Clustering, by_kmeans, by_linkage, by_substitutes
from layertap.analysis.distances import Distances, sense_divergences
from layertap.analysis.groups import Groups
from layertap.analysis.results import finite
from layertap.analysis.spaces import Space
from layertap.analysis.usages import Usages
from layertap.features.gather import blocks
from layertap.views.contexts import Context
from layertap.views.view import View
from layertap_kernels.arrays import Doubles, Floats, Ints
from layertap_kernels.cosines import UnitSums, unit_rows
from .results import Change, Group, LayerSenses, Occurrence, Sense
from .substitutes import Substitutes

_CLUSTERED_ROWS = 2000
"""The size of the sample whose vectors are clustered."""
_MAX_GROUPS_FOR_ALL_PAIRS = 10
_SMALL_SIDE = 32
"""A matrix with so few rows or columns gets a full SVD."""


@dataclass(frozen=True, eq=False)
class WordStudy:
    """A word's occurrences and what is asked about them. This is the same for every layer."""

    rows: Ints
    """Each occurrence's row in the whole store."""
    clusters: int | None
    """The number of clusters, if --clusters fixes it."""
    gold: Groups | None
    """Each occurrence's value of --target."""
    groups: Groups | None
    """Each occurrence's value of --by."""
    usages: Usages | None
    """The occurrences on which the groups' scores are measured."""
    query: tuple[View, int] | None
    """A store of --sentence, and the word's row in it."""
    top: int
    seed: int
    substitutes: Substitutes | None = None
    """If it has those of n occurrences, they are the occurrences of `sample(n)`."""

    def sample(self, size: int) -> Ints:
        """Return up to `size` random positions in `rows`, in order. Every call with that size gives the same."""
        return np.sort(np.random.default_rng(self.seed).permutation(len(self.rows))[:size])


class Induction:
    """The senses of a word in one space. A sample is clustered, and every other occurrence joins the nearest centre."""

    def __init__(self, space: Space, study: WordStudy, method: str, tick: Callable[[float], None]) -> None:
        self._space = space
        self._study = study
        self._method = method
        count = len(study.rows)
        self.assigned = np.full(count, -1)
        """Each occurrence's sense."""
        self.points = np.empty((count, 2))
        """Each occurrence's place on the map."""
        self._centre_cosines = np.empty(count, np.float32)
        self._query_cosines = np.empty(count, np.float32)
        self._group_sums = UnitSums(len(study.groups.names) if study.groups else 0, space.width)

        read = space.reader().vectors
        self._clustering, plane = self._cluster_sample(read)
        self._measure_occurrences(read, plane, tick)
        self._scores = self._score_groups(read)

        self._members = [np.flatnonzero(self.assigned == sense) for sense in range(len(self._clustering.centres))]
        self._typical = [members[self._top(self._centre_cosines[members])] for members in self._members]
        self._outliers = self._top(-self._centre_cosines)[: count // 5]  # among a few occurrences, none stands out
        self._nearest = self._top(self._query_cosines) if study.query else np.empty(0, np.int64)

    def _cluster_sample(self, read: Callable[[Ints], Floats]) -> tuple[Clustering, Doubles]:
        """Assign the occurrences of a sample. Return their clustering, and the plane of the map."""
        study = self._study
        substitutes = study.substitutes if self._method == "substitutes" else None
        sample = study.sample(len(substitutes.weights) if substitutes else _CLUSTERED_ROWS)
        units = unit_rows(read(study.rows[sample]))
        if substitutes:
            clustering = by_substitutes(units, substitutes.weights, study.clusters)
        elif self._method == "kmeans":
            clustering = by_kmeans(units, study.clusters, study.seed)
        else:
            clustering = by_linkage(units, study.clusters)
        self.assigned[sample] = clustering.labels
        return clustering, principal_plane(units)

    def _measure_occurrences(
        self, read: Callable[[Ints], Floats], plane: Doubles, tick: Callable[[float], None]
    ) -> None:
        """Read all occurrences, a block at a time. Assign those outside the sample, and put each on the map."""
        study, space = self._study, self._space
        query = np.zeros(space.width, np.float32)
        if study.query:
            view, row = study.query
            query = unit_rows(space.on(view).reader().vectors(np.array([row])))[0]
        for block in blocks(len(study.rows), space.width):
            units = unit_rows(read(study.rows[block]))
            cosines = self._clustering.cosines(units)
            senses = np.where(self.assigned[block] < 0, cosines.argmax(axis=1), self.assigned[block])
            self.assigned[block] = senses
            self._centre_cosines[block] = cosines[np.arange(len(units)), senses]
            self._query_cosines[block] = units @ query
            self.points[block] = units @ plane
            if study.groups:
                self._group_sums.add(units, study.groups.numbers[block])
            tick(0)
        self.points -= self.points.mean(axis=0)

    def _score_groups(self, read: Callable[[Ints], Floats]) -> Doubles:
        """Return the score of `change` between every two groups, or NaN where one of them has under two texts."""
        groups, usages = self._study.groups, self._study.usages
        scores = np.full((len(groups.names) if groups else 0,) * 2, np.nan)
        if usages:
            distances = Distances.of(usages.text_means(unit_rows(read(usages.rows))), usages.text_periods)
            scores[np.ix_(distances.periods, distances.periods)] = distances.scores
        return scores

    def _top(self, scores: Floats) -> Ints:
        """Return the positions of the --top highest scores."""
        return np.argsort(-scores, kind="stable")[: self._study.top]

    @property
    def quoted_rows(self) -> Ints:
        """The rows whose contexts `describe` needs."""
        return self._study.rows.take(np.concatenate([*self._typical, self._outliers, self._nearest]))

    def describe(self, contexts: dict[int, Context], accuracy: float | None) -> LayerSenses:
        """Return this layer's result. `accuracy` is that of disambiguation, if there was a test store."""
        study = self._study

        def quote(positions: Ints, cosines: Floats) -> tuple[Occurrence, ...]:
            return tuple(
                Occurrence(*contexts[study.rows[position]], int(self.assigned[position]), float(cosines[position]))
                for position in positions
            )

        senses = tuple(
            Sense(
                count=len(members),
                typical=quote(self._typical[sense], self._centre_cosines),
                labels=study.gold.tally(members) if study.gold else {},
                substitutes=self._typical_substitutes(sense),
            )
            for sense, members in enumerate(self._members)
        )
        adjusted_rand, b_cubed = agreement(self.assigned, study.gold.numbers) if study.gold else (None, None)
        groups, changes = self._compare_groups(study.groups) if study.groups else ((), ())
        return LayerSenses(
            layer=self._space.layer,
            site=self._space.site,
            senses=senses,
            silhouette=self._clustering.silhouette,
            outliers=quote(self._outliers, self._centre_cosines),
            adjusted_rand=adjusted_rand,
            b_cubed=b_cubed,
            method=self._method,
            accuracy=accuracy,
            groups=groups,
            changes=changes,
            nearest=quote(self._nearest, self._query_cosines),
        )

    def _typical_substitutes(self, sense: int) -> tuple[str, ...]:
        substitutes = self._study.substitutes
        if not substitutes:
            return ()
        sample = self._study.sample(len(substitutes.weights))
        return substitutes.typical(self.assigned[sample] == sense)

    def _compare_groups(self, groups: Groups) -> tuple[tuple[Group, ...], tuple[Change, ...]]:
        """Measure the change of meaning between groups of occurrences, after Giulianelli et al. (2020).

        Every two groups are compared. If there are many, each is compared only with the next.
        """
        sums, names = self._group_sums, groups.names
        counts = np.zeros((len(names), len(self._members)))
        in_a_group = groups.numbers >= 0
        np.add.at(counts, (groups.numbers[in_a_group], self.assigned[in_a_group]), 1)
        shares = counts / counts.sum(axis=1, keepdims=True)
        described = tuple(
            Group(name, int(count), tuple(own_shares.tolist()), finite(1 - cosine))
            for name, count, own_shares, cosine in zip(names, sums.counts, shares, sums.within(), strict=True)
        )

        numbers = range(len(names))
        pairs = combinations(numbers, 2) if len(names) <= _MAX_GROUPS_FOR_ALL_PAIRS else pairwise(numbers)
        divergences = sense_divergences(shares)
        changes = tuple(
            Change(
                first=names[first],
                second=names[second],
                jsd=float(divergences[first, second]),
                distance=1 - sums.between(first, second),
                score=finite(self._scores[first, second]),
            )
            for first, second in pairs
        )
        return described, changes


def agreement(clusters: Ints, gold: Ints) -> tuple[float, float]:
    """Return the adjusted Rand index and the B-cubed F score. An occurrence whose gold sense is -1 is left out."""
    from sklearn.metrics import adjusted_rand_score  # importing it takes a second, and most runs have no gold senses
    from sklearn.metrics.cluster import contingency_matrix

    has_gold = gold >= 0
    clusters, gold = clusters[has_gold], gold[has_gold]
    counts = contingency_matrix(clusters, gold).astype(np.float64)  # (clusters, gold senses)
    precision = np.sum(counts**2 / counts.sum(axis=1, keepdims=True)) / len(gold)
    recall = np.sum(counts**2 / counts.sum(axis=0, keepdims=True)) / len(gold)
    return float(adjusted_rand_score(clusters, gold)), float(2 * precision * recall / (precision + recall))


def principal_plane(units: Floats) -> Doubles:
    """Return the first two principal directions, as columns. With one row or one dimension, the second is zero."""
    centred = units - units.mean(axis=0)
    # With under three distinct rows there is no second direction, and ARPACK would draw one at random.
    if min(centred.shape) <= _SMALL_SIDE or len(np.unique(units.sum(axis=1))) < 3:
        scores, sizes, rows = np.linalg.svd(centred, full_matrices=False)
    else:
        scores, sizes, rows = svds(centred, 2, tol=1e-4, random_state=0)
    leading = np.argsort(-sizes, kind="stable")[:2]
    scores, directions = scores[:, leading], rows[leading].T
    # A direction's sign is arbitrary, so each is turned towards the row that lies farthest along it.
    farthest = np.take_along_axis(scores, abs(scores).argmax(axis=0)[None], axis=0)
    directions = directions * np.sign(farthest)
    return np.pad(directions.astype(np.float64), [(0, 0), (0, 2 - directions.shape[1])])


def rotate_towards(points: Doubles, other: Doubles) -> Doubles:
    """Rotate or mirror a map to lie as near to another as it can, so that a dot can be followed between the two."""
    return np.asarray(points @ orthogonal_procrustes(points, other)[0])
