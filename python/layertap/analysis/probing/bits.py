"""Entropies by counting, and intervals by resampling records."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from layertap.analysis.results import Interval
from layertap_kernels.arrays import Doubles, Ints

RESAMPLES = 1000


def entropy(values: Ints) -> float:
    shares = np.unique(values, return_counts=True)[1] / len(values)
    return float(abs(shares @ np.log2(shares)))


def conditional_entropy(values: Ints, given: Ints) -> float:
    return max(0.0, entropy(given * (int(values.max()) + 1) + values) - entropy(given))


def interval(values: ArrayLike, records: Ints, seed: int, weights: ArrayLike | None = None) -> Interval:
    """For Σvalues / Σweights, by default the mean. Examples of one record are not independent, so they go together."""
    totals = _resampled([values, weights], records, seed)
    low, high = np.quantile(totals[:, 0] / np.maximum(totals[:, 1], 1), [0.025, 0.975])
    return float(low), float(high)


def r2_interval(true: Doubles, predicted: Doubles, records: Ints, seed: int) -> tuple[float, Interval]:
    """R², and its interval. It is 0 where the true values are all alike."""
    terms = [np.square(true - predicted), centred := true - true.mean(), np.square(centred), np.ones(len(true))]
    errors, sums, squares, counts = np.vstack([np.sum(terms, axis=1), _resampled(terms, records, seed)]).T
    varied = (spreads := squares - sums**2 / counts) > 1e-12 * (squares + np.square(true).mean())
    r2 = np.where(varied, 1 - errors / np.where(varied, spreads, 1), 0)
    low, high = np.quantile(r2[1:], [0.025, 0.975])
    return float(r2[0]), (float(low), float(high))


def _resampled(terms: Sequence[ArrayLike | None], records: Ints, seed: int) -> Doubles:
    """(resamples, terms): the sum of each. None stands for ones."""
    owners = np.unique(records, return_inverse=True)[1]
    sums = np.stack([np.bincount(owners, None if one is None else np.asarray(one, np.float64)) for one in terms])
    chance, count = np.random.default_rng(seed), sums.shape[1]
    return np.array([sums @ np.bincount(chance.integers(count, size=count), minlength=count) for _ in range(RESAMPLES)])
