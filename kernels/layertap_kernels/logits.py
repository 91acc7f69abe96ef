"""Sum the exponentials of logits as they come, a slice of the vocabulary at a time."""

import numpy as np

from .activations import LOG2_E, exp2
from .arrays import Doubles, Floats
from .jit import kernel
from .simd import LANES, at_least, fma, largest, load, splat, total

_NOTHING = -1e30


def log_sums(logits: Floats, classes: Floats) -> Doubles:
    """(rows, 3): log Σ exp(logit) over each of three classes of columns, given as (3, columns) of ones and zeros.

    `logits` may have more columns, up to a multiple of 16. Those are overwritten.
    """
    count = classes.shape[1]
    if len(classes) != 3 or count > logits.shape[1] or logits.shape[1] % LANES or logits.strides[1] != 4:
        raise ValueError("the logits and the classes differ in shape")
    logits[:, count:], sums = _NOTHING, np.empty((len(logits), 4))
    _sums(logits, np.pad(classes, [(0, 0), (0, logits.shape[1] - count)]), sums)
    with np.errstate(divide="ignore"):
        return np.asarray(sums[:, :1] + np.log(sums[:, 1:]))


@kernel
def _sums(logits: Floats, classes: Floats, out: Doubles) -> None:
    """Each row's largest logit, and the three sums of exp(logit - largest)."""
    for i in range(len(logits)):
        peaks = load(logits, (i, 0))
        for j in range(LANES, logits.shape[1], LANES):
            peaks = at_least(peaks, load(logits, (i, j)))
        peak = largest(peaks)
        a = b = c = splat(0)
        for j in range(0, logits.shape[1], LANES):
            shares = exp2((load(logits, (i, j)) - peak) * LOG2_E)
            a = fma(shares, load(classes, (0, j)), a)
            b = fma(shares, load(classes, (1, j)), b)
            c = fma(shares, load(classes, (2, j)), c)
        out[i, 0], out[i, 1], out[i, 2], out[i, 3] = peak, total(a), total(b), total(c)
