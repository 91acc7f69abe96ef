"""Spherical k-means, which chooses its own k. All rows are unit vectors."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from layertap_kernels.arrays import Doubles, Floats, Ints
from layertap_kernels.cosines import unit_rows

MOST_SENSES = 8
LEAST_SILHOUETTE = 0.2
_LEAST_SHARE, _LEAST_ROWS = 0.02, 3
_STARTS, _STEPS = 10, 50
_NOISE = 1e-5
"""Cosine distances below this are rounding error."""


@dataclass(frozen=True, eq=False)
class Clustering:
    centres: Floats
    """Unit vectors, the largest cluster's first."""
    silhouette: float | None
    """Of the best split, even if it was too weak to keep. None if there was none."""

    def assign(self, units: Floats) -> tuple[Ints, Floats]:
        """Each row's nearest centre, and its cosine to it."""
        cosines = units @ self.centres.T
        return cosines.argmax(axis=1), cosines.max(axis=1)


def cluster(units: Floats, count: int | None, seed: int) -> Clustering:
    """Without a `count`, the split with the best silhouette wins. If that is weak, there is one cluster."""
    whole = unit_rows(units.sum(axis=0, keepdims=True))
    smallest = 1 if count else max(_LEAST_ROWS, _LEAST_SHARE * len(units))
    counts: Iterable[int] = [count] if count else range(2, MOST_SENSES + 1)
    reduced, splits = _reduced(units), []
    for k in counts:
        if 1 < k <= len(units) / smallest and (labels := _best_start(reduced, k, smallest, seed)) is not None:
            splits.append((silhouette(reduced, labels), labels))
    if not splits:
        return Clustering(whole, None)
    score, labels = max(splits, key=lambda split: split[0])
    if not count and score < LEAST_SILHOUETTE:
        return Clustering(whole, score)
    order = np.argsort(-np.bincount(labels), kind="stable")
    return Clustering(unit_rows(_sums(units, labels, len(order))[order]), score)


def silhouette(units: Floats, labels: Ints) -> float:
    """With cosine distance. A row's mean distance to a cluster needs only that cluster's sum, so no pair is visited."""
    sizes, rows = np.bincount(labels), np.arange(len(units))
    distances: Doubles = sizes - units @ _sums(units, labels, len(sizes)).T
    inside = distances[rows, labels] / np.maximum(sizes[labels] - 1, 1)
    distances[rows, labels] = np.inf
    outside = (distances / sizes).min(axis=1)
    scores = (outside - inside) / np.maximum(np.maximum(inside, outside), _NOISE)
    return float(np.mean(scores * (sizes[labels] > 1)))


def _reduced(units: Floats) -> Floats:
    """The same lengths and angles, in no more dimensions than there are rows."""
    if len(units) >= units.shape[1]:
        return units
    return np.array(np.linalg.qr(units.T, "r"), np.float32).T.copy()


def _best_start(units: Floats, count: int, smallest: float, seed: int) -> Ints | None:
    """The tightest of several runs, among those whose clusters are all large enough."""
    chance, best, tightest = np.random.default_rng([seed, count]), None, -np.inf
    for _ in range(_STARTS):
        if (centres := _spread_out(units, count, chance)) is None:
            return None
        labels = np.full(len(units), -1)
        for _ in range(_STEPS):
            before, labels = labels, (units @ centres.T).argmax(axis=1)
            centres = unit_rows(sums := _sums(units, labels, count))
            if np.array_equal(before, labels):
                break
        tightness = np.linalg.norm(sums, axis=1).sum()
        if tightness > tightest and np.bincount(labels, minlength=count).min() >= smallest:
            best, tightest = labels, tightness
    return best


def _spread_out(units: Floats, count: int, chance: np.random.Generator) -> Floats | None:
    """The starting centres of k-means++. None if there are not so many distinct rows."""
    chosen, distances = [int(chance.integers(len(units)))], np.full(len(units), 2.0)
    while len(chosen) < count:
        distances = np.minimum(distances, 1 - units @ units[chosen[-1]])
        distances[distances < _NOISE] = 0
        if not distances.any():
            return None
        chosen.append(chance.choice(len(units), p=distances / distances.sum()))
    return units[chosen]


def _sums(units: Floats, labels: Ints, count: int) -> Floats:
    return np.asarray((labels == np.arange(count)[:, None]).astype(np.float32) @ units)
