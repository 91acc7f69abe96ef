"""The permutation test of a word's score, and its correction for testing many words."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from layertap_kernels.arrays import Doubles, Floats, Ints
from layertap_kernels.permutations import mean_differences

_ENOUGH = 100
"""A test stops once so many permutations have reached the word's score. Its p is then known to about a tenth."""
_FIRST_BATCH, _LAST_BATCH = 256, 2048


class Significance(NamedTuple):
    p: float
    chance: float
    """The score that 5% of the permutations exceed."""


def permutation_test(
    texts: Floats, periods: Ints, most: int, rng: np.random.Generator, tick: Callable[[float], None]
) -> Significance:
    """Shuffle the periods of the texts up to `most` times, and count how often the score is reached.

    The test is sequential, so that only small p-values take many permutations. If the 100th to reach the score is
    permutation n, then p is 100 / n. If k < 100 of them all reach it, then p is (k + 1) / (most + 1). Both are valid.
    """
    centred = texts - texts.mean(axis=0)  # this leaves the score as it is, and keeps float32 accurate
    products = centred @ centred.T
    labels = np.unique(periods, return_inverse=True)[1].astype(np.int32)
    # A permutation that ties with the score reaches it, however the two were rounded.
    rounding = 1e-5 * products.trace() / len(labels) ** 2 + 1e-12
    threshold = mean_differences(products, labels[None])[0] - rounding

    batches, done, reached = [], 0, 0
    while done < most and reached < _ENOUGH:
        size = min(max(done, _FIRST_BATCH), _LAST_BATCH, most - done)
        batches.append(mean_differences(products, rng.permuted(np.tile(labels, (size, 1)), axis=1)))
        done += size
        reached += int(np.count_nonzero(batches[-1] >= threshold))
        tick(0)

    scores = np.concatenate(batches)
    if reached < _ENOUGH:
        p = (reached + 1) / (most + 1)
    else:
        p = _ENOUGH / (1 + int(np.flatnonzero(scores >= threshold)[_ENOUGH - 1]))
    rank = int(0.95 * len(scores))
    return Significance(p, float(np.partition(scores, rank)[rank]))


def false_discovery_rates(p: Doubles) -> Doubles:
    """Return each test's q-value, by the procedure of Benjamini and Hochberg."""
    highest_first = np.argsort(-p, kind="stable")
    q = np.empty(len(p))
    q[highest_first] = np.minimum.accumulate(p[highest_first] * len(p) / np.arange(len(p), 0, -1))
    return q
