"""Lay a word's occurrences out on a plane."""

import numpy as np
from scipy.linalg import orthogonal_procrustes
from sklearn.utils.extmath import randomized_svd

from layertap_kernels.arrays import Doubles, Floats


def plane_of(units: Floats) -> Doubles:
    """The first two principal directions, as columns. With one row or one dimension, the second is zero."""
    directions = randomized_svd(units - units.mean(axis=0), 2, n_iter=8, random_state=0)[2]
    return np.pad(directions.T.astype(np.float64), [(0, 0), (0, 2 - len(directions))])


def turned_towards(points: Doubles, other: Doubles) -> Doubles:
    """Rotated or mirrored to lie as near to `other` as they can, so that a dot can be followed from map to map."""
    return np.asarray(points @ orthogonal_procrustes(points, other)[0])
