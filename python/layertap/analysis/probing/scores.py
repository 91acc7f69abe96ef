"""Score a probe: its predictions on the test split, entropies in bits, and bootstrap confidence intervals."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self, cast

import numpy as np
from numpy.typing import ArrayLike

from layertap.analysis.results import Interval
from layertap_kernels.arrays import Bools, Doubles, Floats, Ints

# The ranges that a score can take. Its interval is clipped to one of them.
ZERO_TO_ONE = (0.0, 1.0)
NOT_NEGATIVE = (0.0, math.inf)
UNBOUNDED = (-math.inf, math.inf)

_RESAMPLES = 1000
_Z = 1.96


@dataclass(frozen=True, eq=False)
class Predictions:
    """What a classifier said about each test example."""

    bits: Doubles
    """The cross-entropy: -log₂ of the probability that the true label was given."""
    predicted: Ints
    correct: Bools
    log_probabilities: Floats | None = None
    """(examples, classes). These are kept only for predictions that are to be averaged."""

    @property
    def accuracy(self) -> float:
        return float(self.correct.mean())

    @property
    def cross_entropy(self) -> float:
        return float(self.bits.mean())

    @classmethod
    def averaged(cls, members: Sequence[Self], labels: Ints) -> Self:
        """Average the logits that several classifiers gave to the same examples.

        Unlike a mean of probabilities, this keeps the mean of linear probes a linear probe.
        """
        from scipy.special import log_softmax

        logits = np.mean([cast(Floats, member.log_probabilities) for member in members], axis=0, dtype=np.float64)
        log_probabilities = log_softmax(logits, axis=1)
        predicted = log_probabilities.argmax(axis=1)
        bits = -log_probabilities[np.arange(len(labels)), labels] / math.log(2)
        return cls(bits, predicted, predicted == labels)

    @classmethod
    def concatenated(cls, folds: Sequence[Self]) -> Self:
        return cls(
            bits=np.concatenate([fold.bits for fold in folds]),
            predicted=np.concatenate([fold.predicted for fold in folds]),
            correct=np.concatenate([fold.correct for fold in folds]),
        )


def entropy(values: Ints) -> float:
    """Estimate the entropy in bits, by counting."""
    shares = np.unique(values, return_counts=True)[1] / len(values)
    return float(abs(shares @ np.log2(shares)))


def self_information(values: Ints) -> Doubles:
    """Return -log₂ of each value's relative frequency. The mean of the result is the entropy."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray(np.log2(len(values) / counts)[inverse])


def conditional_entropy(values: Ints, given: Ints) -> float:
    """Estimate H(values | given) in bits, as H(values, given) - H(given)."""
    pairs = given * (int(values.max()) + 1) + values
    return max(0.0, entropy(pairs) - entropy(given))


def bootstrap_interval(
    values: ArrayLike, records: Ints, seed: int, limits: Interval = UNBOUNDED, weights: ArrayLike | None = None
) -> Interval:
    """Return the 95% interval of Σvalues / Σweights, which without weights is the mean of the values.

    The examples of one record are not independent, so whole records are resampled.
    """
    if weights is None:
        weights = np.ones(len(records), np.int64)
    total_weight = np.sum(weights)
    estimate = np.sum(values) / max(total_weight, 1)
    value_sums, weight_sums = _resampled_sums([values, weights], records, seed).T
    resampled = value_sums / np.maximum(weight_sums, 1)
    return _widened_interval(estimate, resampled, len(np.unique(records)), total_weight, limits)


def r2_with_interval(true: Doubles, predicted: Doubles, records: Ints, seed: int) -> tuple[float, Interval]:
    """Return R² and its 95% interval. R² counts as 0 where the true values are all equal."""
    centred = true - true.mean()
    terms = [np.square(true - predicted), centred, np.square(centred), np.ones(len(true))]
    # The first row has the sums over the test split itself, and each other row those over one resample.
    errors, sums, squares, counts = np.vstack([np.sum(terms, axis=1), _resampled_sums(terms, records, seed)]).T
    variation = squares - sums**2 / counts
    varies = variation > 1e-12 * (squares + np.square(true).mean())
    r2 = np.where(varies, 1 - errors / np.where(varies, variation, 1), 0)
    return float(r2[0]), _widened_interval(r2[0], r2[1:], len(np.unique(records)), len(records), (-math.inf, 1))


def _resampled_sums(terms: Sequence[ArrayLike], records: Ints, seed: int) -> Doubles:
    """Resample the records with replacement, and return each term's sum in each resample: (resamples, terms)."""
    record_indices = np.unique(records, return_inverse=True)[1]
    by_record = np.stack([np.bincount(record_indices, np.asarray(term, np.float64)) for term in terms])
    count = by_record.shape[1]
    rng = np.random.default_rng(seed)
    times_drawn = (np.bincount(rng.integers(count, size=count), minlength=count) for _ in range(_RESAMPLES))
    return np.array([by_record @ times for times in times_drawn])


def _widened_interval(estimate: float, resampled: Doubles, records: int, examples: int, limits: Interval) -> Interval:
    """Return the middle 95% of the resampled scores, widened where a small test split makes them too much alike.

    With few records, the interval is stretched as Student's t stretches the normal interval. A test split also cannot
    show the kinds of example that it lacks, so each side is at least as wide as Wilson's interval for zero errors.
    """
    from scipy.special import stdtrit

    low, high = np.quantile(resampled, [0.025, 0.975])
    stretch = stdtrit(records - 1, 0.975) / _Z * math.sqrt(records / (records - 1)) if records > 1 else 1
    sample_size = records if math.isclose(low, high, abs_tol=1e-6) else examples
    wilson_width = _Z**2 / (_Z**2 + sample_size)
    below = max(stretch * (estimate - low), wilson_width)
    above = max(stretch * (high - estimate), wilson_width)
    return float(max(estimate - below, limits[0])), float(min(estimate + above, limits[1]))
