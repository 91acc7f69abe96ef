"""Lay a word's occurrences out on a plane."""

import numpy as np

from layertap_kernels.arrays import Doubles, Floats

_SPARE, _STEPS = 10, 8


def plane_of(units: Floats) -> Doubles:
    """The first two principal directions, as columns. A few steps of subspace iteration find them."""
    centred = units - units.mean(axis=0)
    basis = np.random.default_rng(0).normal(size=(units.shape[1], 2 + _SPARE)).astype(np.float32)
    for _ in range(_STEPS):
        basis = np.linalg.qr(centred.T @ (centred @ basis))[0].astype(np.float32)
    reduced = (centred @ basis).astype(np.float64)
    plane = (basis @ np.linalg.eigh(reduced.T @ reduced)[1])[:, :-3:-1]
    return np.pad(plane, [(0, 0), (0, 2 - plane.shape[1])])


def turned_towards(points: Doubles, other: Doubles) -> Doubles:
    """Rotated or mirrored to lie as near to `other` as they can, so that a dot can be followed from map to map."""
    left, _, right = np.linalg.svd(points.T @ other)
    return np.asarray(points @ left @ right)
