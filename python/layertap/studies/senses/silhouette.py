"""How well labels part some unit vectors."""

import numpy as np

from layertap_kernels.arrays import Doubles, Floats, Ints

NOISE = 1e-5
"""Cosine distances below this are rounding error."""


def silhouette(units: Floats, labels: Ints) -> float:
    """With cosine distance. A row's mean distance to a cluster needs only that cluster's sum, so no pair is visited."""
    sizes, rows = np.bincount(labels), np.arange(len(units))
    distances: Doubles = sizes - units @ sums_by(units, labels, len(sizes)).T
    inside = distances[rows, labels] / np.maximum(sizes[labels] - 1, 1)
    distances[rows, labels] = np.inf
    outside = (distances / sizes).min(axis=1)
    scores = (outside - inside) / np.maximum(np.maximum(inside, outside), NOISE)
    return float(np.mean(scores * (sizes[labels] > 1)))


def sums_by(units: Floats, labels: Ints, count: int) -> Floats:
    return np.asarray((labels == np.arange(count)[:, None]).astype(np.float32) @ units)
