"""Spherical k-means. All rows are unit vectors."""

from collections.abc import Iterable, Iterator

import numpy as np

from layertap_kernels.arrays import Floats, Ints
from layertap_kernels.cosines import unit_rows
from .silhouette import NOISE, sums_by

_STARTS, _STEPS = 10, 50


def kmeans_splits(units: Floats, counts: Iterable[int], smallest: float, seed: int) -> Iterator[Ints]:
    """Labels for each number of clusters, if all of them can have `smallest` rows."""
    reduced = _reduced(units)
    for count in counts:
        if 1 < count <= len(units) / smallest and (labels := _best_start(reduced, count, smallest, seed)) is not None:
            yield labels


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
            centres = unit_rows(sums := sums_by(units, labels, count))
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
        distances[distances < NOISE] = 0
        if not distances.any():
            return None
        chosen.append(chance.choice(len(units), p=distances / distances.sum()))
    return units[chosen]
