"""Score a probe: its predictions on the test split, entropies in bits, and bootstrap confidence intervals."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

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


@dataclass(frozen=True, eq=False)
class Residuals:
    """How far a regression's predictions were from the test values. Each target counts in units of its own variance."""

    by_example: Doubles
    """The squared error, averaged over the targets."""
    by_target: Doubles
    """The squared error, summed over the examples."""
    correlations: Doubles
    """(folds, targets): Pearson's r, or NaN where the values or the predictions are all equal."""

    @classmethod
    def of(cls, true: NDArray[Any], predicted: Doubles, variances: Doubles) -> Self:
        """Score one fold. `variances` are those of `tested_variances`."""
        weights, squares = np.nan_to_num(1 / variances), np.square(true - predicted)
        by_example = squares @ weights / max(1, np.count_nonzero(weights))
        (x, x_squares), (y, y_squares) = _centred(true), _centred(predicted)
        correlations = np.einsum("ij,ij->j", x, y) / np.sqrt(x_squares * y_squares)
        return cls(by_example, squares.sum(axis=0) / variances, correlations[None])

    @classmethod
    def concatenated(cls, folds: Sequence[Self]) -> Self:
        return cls(
            np.concatenate([fold.by_example for fold in folds]),
            np.sum([fold.by_target for fold in folds], axis=0),
            np.concatenate([fold.correlations for fold in folds]),
        )

    @property
    def r2(self) -> Doubles:
        """Each target's R² over all the folds together, or NaN if the target is constant."""
        return 1 - self.by_target / len(self.by_example)

    @property
    def r(self) -> Doubles:
        """Each target's mean correlation in a fold.

        One over all the folds together would be too low. A fold with a high mean is predicted from the others, whose
        mean is then low.
        """
        return np.asarray(np.ma.masked_invalid(self.correlations).mean(axis=0).filled(np.nan))


def tested_variances(values: NDArray[Any]) -> Doubles:
    """Return the variance of each column, or NaN if it is constant."""
    return _centred(values)[1] / len(values)


def _centred(values: NDArray[Any]) -> tuple[Doubles, Doubles]:
    """Return the columns less their means, and their sums of squares. Those are NaN if they are only rounding error."""
    means = values.mean(axis=0, dtype=np.float64)
    centred = values - means
    squares = np.einsum("ij,ij->j", centred, centred)
    return centred, np.where(squares > 1e-24 * len(values) * means**2, squares, np.nan)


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

    The examples of one record are not independent, so whole `records` are resampled, which may be larger groups.
    """
    if weights is None:
        weights = np.ones(len(records), np.int64)
    total_weight = np.sum(weights)
    estimate = np.sum(values) / max(total_weight, 1)
    value_sums, weight_sums = _resampled_sums([values, weights], records, seed).T
    resampled = value_sums / np.maximum(weight_sums, 1)
    return _widened_interval(estimate, resampled, len(np.unique(records)), total_weight, limits)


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
