"""Entropies by counting, and intervals by resampling records."""

import numpy as np
from numpy.typing import ArrayLike

from layertap.analysis.results import Interval
from layertap_kernels.arrays import Ints

RESAMPLES = 1000


def entropy(values: Ints) -> float:
    shares = np.unique(values, return_counts=True)[1] / len(values)
    return float(abs(shares @ np.log2(shares)))


def conditional_entropy(values: Ints, given: Ints) -> float:
    return max(0.0, entropy(given * (int(values.max()) + 1) + values) - entropy(given))


def interval(values: ArrayLike, records: Ints, seed: int, weights: ArrayLike | None = None) -> Interval:
    """For Σvalues / Σweights, by default the mean. Examples of one record are not independent, so they go together."""
    owners = np.unique(records, return_inverse=True)[1]
    sums = np.stack([np.bincount(owners, np.asarray(values, np.float64)), np.bincount(owners, weights)])
    chance, count = np.random.default_rng(seed), sums.shape[1]
    totals = np.array(
        [sums @ np.bincount(chance.integers(count, size=count), minlength=count) for _ in range(RESAMPLES)]
    )
    low, high = np.quantile(totals[:, 0] / np.maximum(totals[:, 1], 1), [0.025, 0.975])
    return float(low), float(high)
