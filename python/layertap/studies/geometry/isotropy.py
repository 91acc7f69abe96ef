"""How evenly vectors use their space."""

import numpy as np

from layertap_kernels.arrays import Doubles, Floats, Ints

SAMPLE_ROWS, _PARTNERS = 4096, 16


def isoscore(covariance: Doubles) -> float:
    """(PR - 1) / (d - 1), where PR = (Σλ)² / Σλ². Σλ is the trace, and Σλ² the sum of the squared entries."""
    squares = float(np.vdot(covariance, covariance))
    if not squares or len(covariance) < 2:
        return np.nan
    return float(np.trace(covariance) ** 2 / squares - 1) / (len(covariance) - 1)


def top_share(products: Doubles) -> float:
    """The first singular value's share of the squares of X, from XᵀX or XXᵀ."""
    total = np.trace(products)
    return float(np.linalg.eigvalsh(products)[-1] / total) if total > 0 else np.nan


def r2_without(sample: Floats, rogues: Ints, seed: int) -> list[float]:
    """r² between the cosines of random pairs of rows, and those without the first of `rogues`, the first two, ...

    The rogues are added to the rest, and never subtracted from the whole, of which they may be 99.9%.
    """
    rest = sample[np.random.default_rng(seed).permutation(len(sample))]
    top, rest[:, rogues] = rest[:, rogues].astype(np.float64), 0
    steps = range(1, min(_PARTNERS + 1, len(sample)))
    first = np.concatenate([np.arange(len(sample) - step) for step in steps])
    second = np.concatenate([np.arange(step, len(sample)) for step in steps])
    dots, squares = np.concatenate([np.vecdot(rest[:-step], rest[step:]) for step in steps]), np.vecdot(rest, rest)

    def cosines(dropped: int) -> Doubles:
        kept = top[:, dropped:]
        lengths = np.sqrt(squares + np.vecdot(kept, kept))
        products = lengths[first] * lengths[second]
        return np.asarray((dots + np.vecdot(kept[first], kept[second])) / np.where(products > 0, products, np.inf))

    whole = cosines(0)
    return [correlation(whole, cosines(dropped)) ** 2 for dropped in range(1, len(rogues) + 1)]


def correlation(first: Doubles, second: Doubles) -> float:
    """Pearson's r, or NaN if either never varies."""
    first, second = first - first.mean(), second - second.mean()
    spread = np.linalg.norm(first) * np.linalg.norm(second)
    return float(np.clip(first @ second / spread, -1, 1)) if spread > 1e-12 else np.nan
