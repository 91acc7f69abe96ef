"""Cluster a sample of occurrences, and choose into how many. All rows are unit vectors."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from layertap_kernels.arrays import Floats, Ints
from layertap_kernels.cosines import unit_rows
from .kmeans import kmeans_splits
from .linkage import linkage_splits
from .silhouette import silhouette, sums_by

MOST_SENSES = 8
_LEAST_SHARE, _LEAST_ROWS = 0.02, 3
_SURE_SHARE, _SURE_ROWS = 0.05, 15
"""A branch of the tree must reach one of these too. Smaller ones are mostly set phrases."""
_CLEAR, _WEAK, _APART = 0.2, 0.1, 0.8
"""A split needs a clear silhouette. In linkage a weak one will do, if two centres have a cosine under the last."""
_CAUTION = 0.85
"""Fewer clusters win, if their silhouette is this share of the best."""
_ALIKE = 0.6
"""Clusters whose substitutes all have such a cosine are one sense."""


@dataclass(frozen=True, eq=False)
class Clustering:
    labels: Ints
    """Of the sample. The largest cluster is 0."""
    centres: Floats
    scale: Floats
    """For each dimension. The centres are of scaled vectors."""
    silhouette: float | None
    """Of the chosen split, even if it was too weak to keep. None if there was none."""

    @classmethod
    def of(cls, units: Floats, labels: Ints, score: float | None, scale: Floats) -> Self:
        order = np.argsort(-np.bincount(labels), kind="stable")
        centres = unit_rows(sums_by(unit_rows(units * scale), labels, len(order))[order])
        return cls(np.argsort(order)[labels], centres, scale, score)

    def joined(self, units: Floats) -> Self:
        """As one cluster."""
        return self.of(units, np.zeros_like(self.labels), self.silhouette, self.scale)

    def cosines(self, units: Floats) -> Floats:
        """(rows, centres)."""
        return np.asarray(unit_rows(units * self.scale) @ self.centres.T)


def by_kmeans(units: Floats, count: int | None, seed: int) -> Clustering:
    """Without a `count`, the split with the best silhouette wins. If that is weak, there is one cluster."""
    counts, smallest = ([count], 1.0) if count else (list(range(2, MOST_SENSES + 1)), _smallest(units))
    labels, score = _choose(units, list(kmeans_splits(units, counts, smallest, seed)), 1)
    found = Clustering.of(units, labels, score, np.ones(units.shape[1], np.float32))
    if not count and (score or 0) < _CLEAR:
        return found.joined(units)
    return replace(found, labels=found.cosines(units).argmax(axis=1))


def by_linkage(units: Floats, count: int | None) -> Clustering:
    labels, score = _cut_tree(unit_rows(units * (scale := _inverse_deviations(units))), count)
    found = Clustering.of(units, labels, score, scale)
    least = _WEAK if (found.centres @ found.centres.T).min() < _APART else _CLEAR
    return found if count or (score or 0) >= least else found.joined(units)


def by_substitutes(units: Floats, substitutes: Floats, count: int | None) -> Clustering:
    """The `substitutes` decide the labels. The `units` give centres, for the occurrences outside the sample."""
    labels, score = _cut_tree(substitutes, count)
    centres = unit_rows(sums_by(substitutes, labels, labels.max() + 1))
    found = Clustering.of(units, labels, score, _inverse_deviations(units))
    return found if count or (centres @ centres.T).min() < _ALIKE else found.joined(units)


def _cut_tree(units: Floats, count: int | None) -> tuple[Ints, float | None]:
    usual = max(_smallest(units), min(_SURE_SHARE * len(units), _SURE_ROWS))
    if not count:
        return _choose(units, list(linkage_splits(units, MOST_SENSES, usual)), _CAUTION)
    splits = (labels for smallest in (usual, _LEAST_ROWS, 1) for labels in linkage_splits(units, count, smallest))
    return _choose(units, next(([labels] for labels in splits if labels.max() + 1 == count), []), 1)


def _choose(units: Floats, splits: list[Ints], caution: float) -> tuple[Ints, float | None]:
    if not splits:
        return np.zeros(len(units), np.int64), None
    scores = np.array([silhouette(units, labels) for labels in splits])
    first = int(np.argmax(scores >= min(scores.max(), caution * scores.max())))
    return splits[first], float(scores[first])


def _smallest(units: Floats) -> float:
    return max(_LEAST_ROWS, _LEAST_SHARE * len(units))


def _inverse_deviations(units: Floats) -> Floats:
    """Half of a z-score. Taking the mean off too would leave a common sense with no direction, and so split it."""
    return np.asarray(1 / (units.std(axis=0) + 1e-3 * units.shape[1] ** -0.5), np.float32)
