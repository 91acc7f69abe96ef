"""Entropies by counting, and intervals by resampling records."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from layertap.analysis.results import Interval
from layertap_kernels.arrays import Doubles, Ints

RESAMPLES = 1000
SHARE, BITS, ANY = (0.0, 1.0), (0.0, math.inf), (-math.inf, math.inf)
"""The values that a figure can take."""
_Z = 1.96


def entropy(values: Ints) -> float:
    shares = np.unique(values, return_counts=True)[1] / len(values)
    return float(abs(shares @ np.log2(shares)))


def self_information(values: Ints) -> Doubles:
    """Of each value, in bits, by counting. Their mean is the entropy."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray(np.log2(len(values) / counts)[places])


def conditional_entropy(values: Ints, given: Ints) -> float:
    return max(0.0, entropy(given * (int(values.max()) + 1) + values) - entropy(given))


def interval(
    values: ArrayLike, records: Ints, seed: int, limits: Interval = ANY, weights: ArrayLike | None = None
) -> Interval:
    """For Σvalues / Σweights, by default the mean. Examples of one record are not independent, so they go together."""
    totals, examples = (
        _resampled([values, weights], records, seed),
        len(records) if weights is None else np.sum(weights),
    )
    figure = np.sum(values) / max(examples, 1)
    return _bounds(figure, totals[:, 0] / np.maximum(totals[:, 1], 1), len(np.unique(records)), examples, limits)


def r2_interval(true: Doubles, predicted: Doubles, records: Ints, seed: int) -> tuple[float, Interval]:
    """R², and its interval. It is 0 where the true values are all alike."""
    terms = [np.square(true - predicted), centred := true - true.mean(), np.square(centred), np.ones(len(true))]
    errors, sums, squares, counts = np.vstack([np.sum(terms, axis=1), _resampled(terms, records, seed)]).T
    varied = (spreads := squares - sums**2 / counts) > 1e-12 * (squares + np.square(true).mean())
    r2 = np.where(varied, 1 - errors / np.where(varied, spreads, 1), 0)
    return float(r2[0]), _bounds(r2[0], r2[1:], len(np.unique(records)), len(records), (-math.inf, 1))


def _bounds(figure: float, resampled: Doubles, records: int, examples: int, limits: Interval) -> Interval:
    """The middle 95% of the resamples, widened where a small test makes them too much alike.

    With few records, they are stretched as Student's t stretches the normal interval. And a test cannot show the kinds
    of example that it lacks, so each side reaches at least as far as Wilson's interval does when nothing is wrong.
    """
    from scipy.special import stdtrit

    low, high = np.quantile(resampled, [0.025, 0.975])
    stretch = stdtrit(records - 1, 0.975) / _Z * math.sqrt(records / (records - 1)) if records > 1 else 1
    least = _Z**2 / (_Z**2 + (records if math.isclose(low, high, abs_tol=1e-6) else examples))
    below, above = max(stretch * (figure - low), least), max(stretch * (high - figure), least)
    return float(max(figure - below, limits[0])), float(min(figure + above, limits[1]))


def _resampled(terms: Sequence[ArrayLike | None], records: Ints, seed: int) -> Doubles:
    """(resamples, terms): the sum of each. None stands for ones."""
    owners = np.unique(records, return_inverse=True)[1]
    sums = np.stack([np.bincount(owners, None if one is None else np.asarray(one, np.float64)) for one in terms])
    chance, count = np.random.default_rng(seed), sums.shape[1]
    return np.array([sums @ np.bincount(chance.integers(count, size=count), minlength=count) for _ in range(RESAMPLES)])
